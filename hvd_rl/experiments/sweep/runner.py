"""Runs a grid to its end: what is finished is left alone, and the rest starts or resumes as slots come free."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from hvd_rl.cluster.horovod.version import horovod_problem
from hvd_rl.cluster.host import cores_per_rank
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.experiments.sweep.attempt import Attempt, claim, require_own_files
from hvd_rl.experiments.sweep.grid import Grid, GridRun
from hvd_rl.experiments.sweep.packing import array_share, pack, visible_gpus
from hvd_rl.experiments.sweep.table import Row, watching
from hvd_rl.experiments.sweep_files import Manifest, read_manifest, write_failure, write_manifest
from hvd_rl.loading import override
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.config_file import is_run
from hvd_rl.runs.resume.stored import config_of_begun_run
from hvd_rl.training.resuming import finished_summary, require_same_experiment, settled_config
from hvd_rl.urls import require_local_run

_POLL_SECONDS = 0.1


def run_sweep(grid: Grid, folder: Path, ranks: int, parallel: int | None) -> list[Row]:
    """Returns this process's share of the runs, each `finished`, `failed`, `stopped` or still `waiting`."""
    task, tasks = array_share(os.environ)
    replicas = max(run.config.cluster.replicas for run in grid.runs)
    if ranks > 1 and replicas > 1:
        raise InputError(
            f"--ranks {ranks}: the {replicas} of cluster.replicas share one process. Use only one of the two."
        )
    if ranks > 1 and (problem := horovod_problem()):
        raise InputError(f"--ranks {ranks}: {problem}")
    manifest = _extended_manifest(grid, folder)
    own = grid.runs[task::tasks]
    wanted = [run.config.cluster.threads or 0 for run in own]
    # Finished runs count too, so that the same command always gives a run the same threads.
    packing = pack(
        len(own), ranks, max(wanted, default=0), parallel, cores_per_rank(1), visible_gpus(), replicas
    )
    rows = [_row(run, folder, packing.threads) for run in own]
    write_manifest(folder, manifest)
    console = Console()
    share = f", of which array task {task + 1} of {tasks} takes {len(own)}" if tasks > 1 else ""
    console.say(
        f"{folder}: {_count(len(grid.runs), 'run')}{share}; {sum(r.status == 'finished' for r in rows)} finished. "
        f"{len(packing.slots)} at a time, each with {_count(ranks, 'rank')} of {_count(packing.threads, 'thread')}"
        + (f" and {_count(len(packing.slots[0]), 'GPU')}." if packing.slots[0] else ".")
    )
    if left_out := sorted(set(manifest.runs) - {run.name for run in grid.runs}):
        console.warn(
            f"These runs of the sweep are not in this command, and stay as they are: {' '.join(left_out)}"
        )
    _Slots(rows, ranks, packing.slots).run()
    return rows


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _extended_manifest(grid: Grid, folder: Path) -> Manifest:
    require_local_run(folder)
    if is_run(folder):
        raise InputError(f"{folder}: holds a single run. Choose another --run folder for the sweep.")
    earlier = read_manifest(folder) or Manifest(grid.keys, [])
    if earlier.keys != grid.keys:
        there, now = (", ".join([*keys, "seeds"]) for keys in (earlier.keys, grid.keys))
        raise InputError(
            f"{folder}: is a sweep over {there}, and this command is one over {now}. "
            "Keep its keys and their order, or choose another --run folder."
        )
    return Manifest(grid.keys, list(dict.fromkeys([*earlier.runs, *(run.name for run in grid.runs)])))


def _row(run: GridRun, folder: Path, threads: int) -> Row:
    """Raises InputError if its folder holds another experiment."""
    path = folder / run.name
    config = settled_config(run.config, config_of_begun_run(path))
    require_own_files(path)
    if checkpoint := manifests.newest(path / "checkpoints"):
        require_same_experiment(path, checkpoint, config)
    status = "finished" if finished_summary(path, config) else "waiting"
    # Left to itself, each run would size its threads and actors for the whole host.
    share = [f"cluster.threads={config.cluster.threads or threads}"]
    if mirror := config.checkpoint.mirror:
        share.append(
            f"checkpoint.mirror={json.dumps(mirror.rstrip('/') + '/' + run.name, ensure_ascii=False)}"
        )
    return Row(run.name, path, override(config, share, ("cluster.", "checkpoint.")), status)


class _Slots:
    def __init__(self, rows: list[Row], ranks: int, slots: list[list[str]]) -> None:
        self._rows, self._ranks, self._gpus = rows, ranks, slots
        self._running: dict[int, tuple[Row, Attempt]] = {}
        self._signals = 0

    def run(self) -> None:
        with self._counting_signals(), watching(self._rows) as show:
            while self._running or (self._pending() and not self._signals):
                self._collect()
                if not self._signals:
                    self._fill()
                show(stopping=self._signals > 0)
                time.sleep(_POLL_SECONDS)

    def _pending(self) -> list[Row]:
        return [row for row in self._rows if row.status in ("waiting", "in use")]

    def _collect(self) -> None:
        for slot, (row, attempt) in list(self._running.items()):
            if self._signals > 1:
                attempt.kill()
            if not attempt.running:
                del self._running[slot]
                self._end(row, *attempt.outcome(stopping=self._signals > 0))
            elif self._signals:
                attempt.ask_to_stop()

    def _fill(self) -> None:
        free = [slot for slot in range(len(self._gpus)) if slot not in self._running]
        for row in self._pending():
            if not free:
                return
            try:
                if attempt := self._start(row, self._gpus[free[0]]):
                    self._running[free.pop(0)] = row, attempt
            except (OSError, InputError) as error:
                self._end(row, "failed", str(error))

    def _start(self, row: Row, gpus: list[str]) -> Attempt | None:
        log = claim(row.path)
        if log is None:
            row.status = "in use"
            return None
        with log:
            if finished_summary(row.path, row.config):  # by whoever had it
                row.status = "finished"
                return None
            row.status = "running"
            return Attempt(row.path, row.config, log, self._ranks, gpus)

    def _end(self, row: Row, status: str, cause: str) -> None:
        row.status, row.cause = status, cause
        if status == "failed":
            with contextlib.suppress(InputError):  # the disk may be full; the cause is still shown
                write_failure(row.path, cause)

    @contextlib.contextmanager
    def _counting_signals(self) -> Iterator[None]:
        """The first stops every run with a checkpoint, and the second does not wait for that."""

        def note(number: int, frame: object) -> None:
            # `timeout` and Slurm may deliver one SIGTERM twice, so only Ctrl-C can be the second.
            self._signals += number == signal.SIGINT or not self._signals

        earlier = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
