"""`hvd_rl.evaluate`, which is also what the command `evaluate` runs."""

import contextlib
import datetime
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from hvd_rl.config.frames import is_frame, saved_frame
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.ope.baselines import Baseline, GivenBaseline, parse_baseline
from hvd_rl.ope.env_comparison import compare_in_env
from hvd_rl.ope.periods import parse_since
from hvd_rl.runs.config_file import read_config
from hvd_rl.serving.playing import score
from hvd_rl.serving.saved_run import SavedRun, local_run, open_run
from hvd_rl.urls import url_of

if TYPE_CHECKING:
    from hvd_rl.ope.log_evaluation import Judgement

_DEFAULT_EPISODES = 10

RunName = str | os.PathLike[str]


def evaluate(
    run: RunName | Sequence[RunName],
    dataset: Any = None,
    baseline: GivenBaseline | None = None,
    *,
    since: str | datetime.date | None = None,
    episodes: int | None = None,
    overrides: Sequence[str] = (),
    best: bool = False,
    trust_code: bool = False,
) -> Any:
    """Scores a run's policy in its env, or judges it on a `dataset`. Returns what `hvd-rl evaluate --json` prints.

    The dataset is a path, a DataFrame or a list of those. A list of runs is ranked on it, and gives a list. The
    `baseline` is `"action=LABEL"`, `"column=NAME"`, a run's folder, `"file.py:function"` or a function.
    """
    is_list = isinstance(run, list | tuple)
    names = list(run) if isinstance(run, list | tuple) else [run]
    if dataset is None and (is_list or since):
        raise InputError(f"{'A list of runs' if is_list else 'since'} needs a dataset.")
    with _as_paths(dataset) as paths:
        request = Request(names, paths, baseline, episodes, overrides, best=best, trust_code=trust_code)
        if paths is None:
            return request.in_env()
        results = [judgement.result for judgement in request.on_log(since)]
    return results if is_list else results[0]


class Request:
    """The runs of one evaluation and their baseline, opened with its settings."""

    def __init__(
        self,
        runs: Sequence[Any],
        dataset: str | list[str] | None,
        baseline: GivenBaseline | None,
        episodes: int | None,
        overrides: Sequence[str],
        *,
        best: bool,
        trust_code: bool,
    ) -> None:
        def opened(given: Any, overrides: Sequence[str], *, best: bool) -> SavedRun:
            folder = local_run(Path(given), best=best)
            count = episodes or read_config(folder).evaluation.episodes or _DEFAULT_EPISODES
            from_flags = [f"evaluation.episodes={count}"]
            if dataset:
                # The share of one log that training used says nothing about another log.
                from_flags += [f"dataset.path={json.dumps(dataset)}", "dataset.fraction=1"]
            return open_run(folder, [*from_flags, *overrides], best=best, trust_code=trust_code)

        if not runs:
            raise InputError("There is no run to evaluate.")
        self.runs = [opened(run, overrides, best=best) for run in runs]
        self.baseline: Baseline | None = None
        if baseline is not None:
            self.baseline = parse_baseline(baseline, lambda other: opened(other, (), best=False))

    def in_env(self) -> dict[str, Any]:
        (run,) = self.runs
        return compare_in_env(run, self.baseline, Console()) if self.baseline else score(run)

    def on_log(self, since: str | datetime.date | None, updates: int | None = None) -> list["Judgement"]:
        start = None if since is None else parse_since(since)
        self.runs[0].claim_device()  # before the next import, which loads TensorFlow
        from hvd_rl.ope.log_evaluation import evaluate_on_log

        return evaluate_on_log(self.runs, self.baseline, start, updates, Console())


@contextlib.contextmanager
def _as_paths(dataset: Any) -> Iterator[list[str] | None]:
    """Yields the dataset's paths. A DataFrame is in a file for as long as the block lasts."""
    if dataset is None:
        yield None
        return
    given = list(dataset) if isinstance(dataset, list | tuple) else [dataset]
    if not given or not all(is_frame(part) or isinstance(part, str | os.PathLike) for part in given):
        raise InputError(
            f"A dataset is a path, a DataFrame, a dict of arrays or a list of those, not {dataset!r:.200}."
        )
    with TemporaryDirectory() as folder:
        paths = []
        for number, part in enumerate(given, 1):
            if is_frame(part):
                name = f"DataFrame {number}" if len(given) > 1 else "DataFrame"
                part = Path(saved_frame(part, Path(folder))).rename(Path(folder, f"{name}.parquet"))
            paths.append(url_of(part) or os.fspath(part))
        try:
            yield paths
        except InputError as error:
            message = re.sub(rf"{re.escape(folder)}/(DataFrame[ \d]*)\.parquet", r"the \1", str(error))
            raise InputError(message) from None
