"""Finds the runs that a report is about, and reads what each has reached so far."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.experiments.metric_lines import numbers_of, read_metrics
from hvd_rl.experiments.sweep_files import MANIFEST, read_failure, read_manifest
from hvd_rl.runs import config_file, summary_file
from hvd_rl.runs.format_version import FORMAT_VERSION

_SEARCH_DEPTH = 3


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # finished, stopped, failed, or unfinished if it is training or was killed
    cause: str
    config: Config
    ranks: int | None
    score: float | None  # only a finished run has one
    columns: dict[str, np.ndarray]  # metrics by name, with NaN in the lines that lack one
    spent: dict[str, float]  # seconds by phase, and in all as `total`
    sources: dict[str, str]  # digests of its data and its code, as far as it has recorded them
    episode_returns: list[float]  # of its latest evaluation
    changes: str  # the settings that it changed on the way, with their earlier values

    def curve(self, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
        if x not in self.columns or y not in self.columns:
            return np.zeros(0), np.zeros(0)
        both = ~np.isnan(self.columns[x] + self.columns[y])
        return self.columns[x][both], self.columns[y][both]

    def last(self, name: str) -> float | None:
        values = self.curve(name, name)[1]
        return float(values[-1]) if len(values) else None


class Absent(NamedTuple):
    """A run that has left nothing to read."""

    name: str
    status: str
    cause: str


class Results(NamedTuple):
    runs: list[Result]
    absent: list[Absent]
    swept_keys: list[str]


def read_results(paths: Sequence[Path]) -> Results:
    """Each path is a run, a sweep, or a folder that holds some. A run that is named twice counts once."""
    results, seen = Results([], [], []), set()
    for path in paths:
        found = list(_find(path, _SEARCH_DEPTH, results.swept_keys)) if os.path.isdir(path) else []  # noqa: PTH112
        if not found:
            raise InputError(f"{path}: is neither a run nor a sweep, nor a folder that holds one.")
        for run in found:
            if run.resolve() in seen:
                continue
            seen.add(run.resolve())
            if not config_file.is_run(run):
                cause = read_failure(run)
                results.absent.append(Absent(str(run), "failed" if cause else "not started", cause or ""))
                continue
            try:
                results.runs.append(_read(run))
            except InputError as error:
                if run == path:
                    raise
                results.absent.append(Absent(str(run), "unreadable", str(error)))
    return results


def _find(folder: Path, depth: int, swept_keys: list[str]) -> Iterator[Path]:
    if config_file.is_run(folder):
        yield folder
    elif os.path.exists(folder / MANIFEST) and (manifest := read_manifest(folder)):  # noqa: PTH110
        swept_keys += manifest.keys
        yield from (folder / name for name in manifest.runs)
    elif depth:
        for child in sorted(folder.glob("[!.]*/")):
            yield from _find(child, depth - 1, swept_keys)


def _read(run: Path) -> Result:
    config, summary = config_file.read_config(run), summary_file.read_summary(run) or {}
    numbers, lines = numbers_of(summary), read_metrics(run)
    if numbers.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{run / 'summary.json'}: has a newer format. Upgrade hvd_rl to read it.")
    status, cause = str(summary.get("status", "unfinished")), str(summary.get("error", ""))
    if summary and summary_file.reached_its_return(summary):
        status, cause = "finished", "Ended early, at train.stop_at_return."
    if status != "finished" and (failure := read_failure(run)):
        status, cause = "failed", failure
    names = {name for line in lines for name in line}
    code, returns = summary.get("code"), summary.get("eval_returns")
    sources = {"data": summary.get("dataset_fingerprint"), **(code if isinstance(code, dict) else {})}
    return Result(
        str(run),
        status,
        cause,
        config,
        int(numbers["world_size"]) if "world_size" in numbers else None,
        numbers.get("eval_return") if status == "finished" else None,
        {name: np.array([line.get(name, np.nan) for line in lines]) for name in names},
        _spent(summary, lines),
        sources={f"{name} digest": str(digest)[:8] for name, digest in sources.items() if digest},
        episode_returns=[*numbers_of(dict(enumerate(returns if isinstance(returns, list) else []))).values()],
        changes=_changes(run, "env_steps" if config.online else "updates"),
    )


def _changes(run: Path, unit: str) -> str:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        changes = map(json.loads, (run / "changes.jsonl").read_bytes().splitlines())
        return "; ".join(f"{c['key']} was {json.dumps(c['old'])} until {c[unit]:,}" for c in changes)
    return ""


def _spent(summary: dict[str, Any], lines: list[dict[str, float]]) -> dict[str, float]:
    """Only the summary includes the last checkpoint and the final evaluation."""
    if phases := numbers_of(summary.get("phase_seconds")):
        return phases | {"total": numbers_of(summary).get("seconds", 0.0)}
    line = next((line for line in reversed(lines) if "time/learning_seconds" in line), {})
    phases = {k[len("time/") :].removesuffix("_seconds"): v for k, v in line.items() if k.startswith("time/")}
    return phases | {"total": line.get("seconds", 0.0)}
