"""Finds the runs that a report is about, and reads what each has reached so far."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvd_rl.config.keys import flat_settings
from hvd_rl.config.secrets import masked, remember_secrets, without_secrets
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.experiments.metric_lines import is_usable_number, numbers_of, read_metrics
from hvd_rl.experiments.sweep_files import MANIFEST_FILE, read_failure, read_manifest
from hvd_rl.masking import scrubbed
from hvd_rl.runs.config_file import is_run, read_config
from hvd_rl.runs.format_version import FORMAT_VERSION
from hvd_rl.runs.summary_file import Summary, reached_its_return, read_summary

_SEARCH_DEPTH = 3


class Line(NamedTuple):
    """The points of one curve."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Run:
    """What a run folder says of its run."""

    name: str  # its path, as the user gave it
    status: str  # finished, stopped, failed, or unfinished if it is training or was killed
    cause: str  # why it failed or ended early
    config: Config
    ranks: int | None  # unknown until it has a summary
    score: float | None  # the mean return of its final evaluation; only a finished run has one
    metrics: dict[str, np.ndarray]  # a value for each logged line, which is NaN where the line has none
    seconds_by_phase: dict[str, float]  # and in all, as `total`
    digests: dict[str, str]  # of its data and its code, as far as it has recorded them
    episode_returns: list[float]  # of its latest evaluation
    changes: str  # the settings that it changed on the way, with their earlier values

    def curve(self, x_metric: str, y_metric: str) -> Line:
        """Returns one metric against another, from the lines that have both."""
        if x_metric not in self.metrics or y_metric not in self.metrics:
            return Line(np.zeros(0), np.zeros(0))
        has_both = ~np.isnan(self.metrics[x_metric] + self.metrics[y_metric])
        return Line(self.metrics[x_metric][has_both], self.metrics[y_metric][has_both])

    def values(self, metric: str) -> np.ndarray:
        """Returns every logged value of a metric."""
        values = self.metrics.get(metric, np.zeros(0))
        return values[~np.isnan(values)]

    def last(self, metric: str) -> float | None:
        values = self.values(metric)
        return float(values[-1]) if len(values) else None


class AbsentRun(NamedTuple):
    """A run that has left nothing to read."""

    name: str
    status: str  # not started, failed or unreadable
    cause: str


@dataclass
class FoundRuns:
    """Everything that was found under the user's paths."""

    runs: list[Run] = field(default_factory=list)
    absent: list[AbsentRun] = field(default_factory=list)
    swept_keys: list[str] = field(default_factory=list)  # the settings that the sweeps among them vary


def read_runs(paths: Sequence[Path]) -> FoundRuns:
    """Reads the runs under each path: a run, a sweep, or a folder that holds some.

    A run that is named twice counts once. One that cannot be read is listed as absent, unless the user named
    that very run, which raises InputError.
    """
    found = FoundRuns()
    visited: set[Path] = set()
    for path in paths:
        for folder in _require_run_folders(path, found.swept_keys):
            if folder.resolve() in visited:
                continue
            visited.add(folder.resolve())
            if not is_run(folder):
                cause = read_failure(folder) or ""
                found.absent.append(AbsentRun(str(folder), "failed" if cause else "not started", cause))
                continue
            try:
                found.runs.append(_read_run(folder))
            except InputError as error:
                if folder == path:
                    raise
                found.absent.append(AbsentRun(str(folder), "unreadable", str(error)))
    return found


def _require_run_folders(path: Path, swept_keys: list[str]) -> list[Path]:
    # Unlike pathlib's, the checks of os.path do not raise on a path that may not be read.
    folders = list(_run_folders(path, _SEARCH_DEPTH, swept_keys)) if os.path.isdir(path) else []  # noqa: PTH112
    if not folders:
        raise InputError(f"{path}: is neither a run nor a sweep, nor a folder that holds one.")
    return folders


def _run_folders(folder: Path, depth: int, swept_keys: list[str]) -> Iterator[Path]:
    """Yields the runs at most `depth` levels down, and adds the keys of each sweep on the way to `swept_keys`."""
    if is_run(folder):
        yield folder
        return
    manifest = read_manifest(folder) if os.path.exists(folder / MANIFEST_FILE) else None  # noqa: PTH110
    if manifest:
        swept_keys.extend(manifest.keys)
        yield from (folder / name for name in manifest.runs)
    elif depth > 0:
        for child in sorted(folder.glob("[!.]*/")):
            yield from _run_folders(child, depth - 1, swept_keys)


def _read_run(folder: Path) -> Run:
    stored_config = read_config(folder)
    remember_secrets(flat_settings(stored_config))
    config = masked(stored_config)
    summary = read_summary(folder) or {}
    numbers = numbers_of(summary)
    if numbers.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder / 'summary.json'}: has a newer format. Upgrade hvd_rl to read it.")
    status, cause = _status_and_cause(folder, summary)
    lines = read_metrics(folder)
    metric_names = {name for line in lines for name in line}
    return Run(
        name=str(folder),
        status=status,
        cause=scrubbed(cause),
        config=config,
        ranks=int(numbers["world_size"]) if "world_size" in numbers else None,
        score=numbers.get("eval_return") if status == "finished" else None,
        metrics={name: np.array([line.get(name, np.nan) for line in lines]) for name in metric_names},
        seconds_by_phase=_seconds_by_phase(summary, lines),
        digests=_digests(summary),
        episode_returns=_episode_returns(summary),
        changes=_describe_changes(folder, "env_steps" if config.online else "updates"),
    )


def _status_and_cause(folder: Path, summary: Summary) -> tuple[str, str]:
    if summary and reached_its_return(summary):
        return "finished", "Ended early, at train.stop_at_return."
    status = str(summary.get("status", "unfinished"))
    failure = read_failure(folder)
    if failure and status != "finished":
        return "failed", failure
    return status, str(summary.get("error", ""))


def _digests(summary: Summary) -> dict[str, str]:
    digests = {"data": summary.get("dataset_fingerprint")}
    if isinstance(summary.get("code"), dict):
        digests |= summary["code"]
    if isinstance(summary.get("inputs"), dict):
        for name, of_hosts in summary["inputs"].items():  # such as `variable:env.kwargs.level=LEVEL`
            kind, _, argument = name.partition(":")
            if kind != "code" and isinstance(of_hosts, list):
                digests[argument.partition("=")[0]] = "".join(map(str, of_hosts))
    return {f"{name} digest": str(digest)[:8] for name, digest in digests.items() if digest}


def _episode_returns(summary: Summary) -> list[float]:
    returns = summary.get("eval_returns")
    if not isinstance(returns, list):
        return []
    return [float(value) for value in returns if is_usable_number(value)]


def _describe_changes(folder: Path, unit: str) -> str:
    """Returns a text such as `agent.gamma was 0.9 until 5,000`, which is empty if nothing changed."""
    try:
        changes = map(json.loads, (folder / "changes.jsonl").read_bytes().splitlines())
        texts = []
        for change in changes:
            (old,) = without_secrets({change["key"]: change["old"]}).values()
            texts.append(f"{change['key']} was {json.dumps(old)} until {change[unit]:,}")
        return "; ".join(texts)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return ""


def _seconds_by_phase(summary: Summary, lines: list[dict[str, float]]) -> dict[str, float]:
    """Prefers the summary's times to the log's, which lack the last checkpoint and the final evaluation."""
    phases = numbers_of(summary.get("phase_seconds"))
    if phases:
        return phases | {"total": numbers_of(summary).get("seconds", 0.0)}
    latest = next((line for line in reversed(lines) if "time/learning_seconds" in line), {})
    phases = {
        metric.removeprefix("time/").removesuffix("_seconds"): seconds
        for metric, seconds in latest.items()
        if metric.startswith("time/")
    }
    return phases | {"total": latest.get("seconds", 0.0)}
