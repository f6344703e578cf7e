"""Runs a grid to its end: what is finished is left alone, and the rest starts or resumes as slots come free."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from hvd_rl.cluster.horovod.version import horovod_problem, is_up_to_date
from hvd_rl.cluster.host import cores_per_rank
from hvd_rl.config.secrets import masked
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.experiments.sweep.attempt import Attempt, Outcome, claim, require_own_files
from hvd_rl.experiments.sweep.grid import Grid, GridRun
from hvd_rl.experiments.sweep.packing import ArrayTask, Packing, array_task, pack, visible_gpus
from hvd_rl.experiments.sweep.progress import SweepRun, progress_display
from hvd_rl.experiments.sweep_files import SweepManifest, read_manifest, write_failure, write_manifest
from hvd_rl.loading import override
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.config_file import is_run
from hvd_rl.runs.remote_sync.sync import mirror_has_summary
from hvd_rl.runs.resume.stored import config_of_begun_run
from hvd_rl.runs.summary_file import read_summary
from hvd_rl.training.resuming import finished_summary, require_same_experiment, settled_config
from hvd_rl.urls import require_local_run

_POLL_SECONDS = 0.1


def run_sweep(grid: Grid, folder: Path, ranks: int, parallel: int | None) -> list[SweepRun]:
    """Trains this process's share of the grid, and returns those runs with their last status.

    Everything that can be refused raises InputError before anything is written.
    """
    task = array_task(os.environ)
    replicas = max(run.config.cluster.replicas for run in grid.runs)
    _require_usable_ranks(ranks, replicas)
    manifest = _extended_manifest(grid, folder)
    share = grid.runs[task.position :: task.total]
    packing = pack(
        runs=len(
            share
        ),  # finished runs count too, so that the same command always gives a run the same threads
        ranks=ranks,
        threads=max((run.config.cluster.threads or 0 for run in share), default=None),
        parallel=parallel,
        cores=cores_per_rank(1),
        gpus=visible_gpus(),
        replicas=replicas,
    )
    runs = [_prepare(run, folder, packing.threads) for run in share]
    write_manifest(folder, manifest)

    console = Console()
    console.say(f"{folder}: {_describe_share(grid, task, runs)} {_describe_packing(packing, ranks)}")
    if left_out := sorted(set(manifest.runs) - {run.name for run in grid.runs}):
        console.warn(
            f"These runs of the sweep are not in this command, and stay as they are: {' '.join(left_out)}"
        )
    _Scheduler(runs, ranks, packing.slot_gpus).run()
    return runs


def _require_usable_ranks(ranks: int, replicas: int) -> None:
    if ranks == 1:
        return
    if replicas > 1:
        raise InputError(
            f"--ranks {ranks}: the {replicas} of cluster.replicas share one process. Use only one of the two."
        )
    if problem := horovod_problem():
        raise InputError(f"--ranks {ranks}: {problem}")
    if not is_up_to_date():
        raise InputError(
            f"--ranks {ranks}: Horovod is not this release's build, and its horovodrun may show your environment to "
            "other users. Run: hvd-rl install-horovod"
        )


def _extended_manifest(grid: Grid, folder: Path) -> SweepManifest:
    """Returns the folder's manifest with the grid's runs added. Raises InputError if it holds something else."""
    require_local_run(folder)
    if is_run(folder):
        raise InputError(f"{folder}: holds a single run. Choose another --run folder for the sweep.")
    stored = read_manifest(folder) or SweepManifest(grid.keys, [])
    if stored.keys != grid.keys:
        stored_keys = ", ".join([*stored.keys, "seeds"])
        given_keys = ", ".join([*grid.keys, "seeds"])
        raise InputError(
            f"{folder}: is a sweep over {stored_keys}, and this command is one over {given_keys}. "
            "Keep its keys and their order, or choose another --run folder."
        )
    names = [*stored.runs, *(run.name for run in grid.runs)]
    return SweepManifest(grid.keys, list(dict.fromkeys(names)))


def _prepare(run: GridRun, folder: Path, threads: int) -> SweepRun:
    """Returns the run with the config to launch it with. Raises InputError if its folder holds another experiment."""
    path = folder / run.name
    config = settled_config(run.config, config_of_begun_run(path))
    require_own_files(path)
    if checkpoint := manifests.newest(path / "checkpoints"):
        require_same_experiment(path, checkpoint, config)

    # Left to itself, each run would size its threads and actors for the whole host, and all would share a mirror.
    overrides = [f"cluster.threads={config.cluster.threads or threads}"]
    if common_mirror := masked(config).checkpoint.mirror:
        mirror = f"{common_mirror.rstrip('/')}/{run.name}"
        overrides.append(f"checkpoint.mirror={json.dumps(mirror, ensure_ascii=False)}")
    config = override(config, overrides, ("cluster.", "checkpoint."))
    return SweepRun(run.name, path, config, "finished" if _is_finished(path, config) else "waiting")


def _is_finished(run: Path, config: Config) -> bool:
    """Returns whether the run needs no job: none to train, and none to send its result to its mirror."""
    summary = finished_summary(run, config)
    if summary is None or summary != read_summary(run):  # they differ while the ending is held back
        return False
    return not config.checkpoint.mirror or mirror_has_summary(config.checkpoint.mirror, summary)


def _describe_share(grid: Grid, task: ArrayTask, runs: list[SweepRun]) -> str:
    text = _counted(len(grid.runs), "run")
    if task.total > 1:
        text += f", of which array task {task.position + 1} of {task.total} takes {len(runs)}"
    finished = sum(run.status == "finished" for run in runs)
    return f"{text}; {finished} finished."


def _describe_packing(packing: Packing, ranks: int) -> str:
    resources = f"{_counted(ranks, 'rank')} of {_counted(packing.threads, 'thread')}"
    if gpus := packing.slot_gpus[0]:
        resources += f" and {_counted(len(gpus), 'GPU')}"
    return f"{len(packing.slot_gpus)} at a time, each with {resources}."


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


class _Scheduler:
    """Keeps every slot busy with a run, until all have ended or a signal stops the sweep."""

    def __init__(self, runs: list[SweepRun], ranks: int, slot_gpus: list[list[str]]) -> None:
        self._runs = runs
        self._ranks = ranks
        self._slot_gpus = slot_gpus
        self._busy_slots: dict[int, tuple[SweepRun, Attempt]] = {}
        self._stopping = (
            False  # no run starts, and those that are running are asked to stop with a checkpoint
        )
        self._killing = False  # they are not waited for

    def run(self) -> None:
        with self._handling_signals(), progress_display(self._runs) as display:
            while self._busy_slots or (self._pending() and not self._stopping):
                self._check_on_attempts()
                if not self._stopping:
                    self._fill_free_slots()
                display.update(stopping=self._stopping)
                time.sleep(_POLL_SECONDS)

    def _pending(self) -> list[SweepRun]:
        return [run for run in self._runs if run.status in ("waiting", "in use")]

    def _check_on_attempts(self) -> None:
        """Frees the slots of the attempts that have ended, and passes a stop on to the others."""
        for slot, (run, attempt) in list(self._busy_slots.items()):
            if self._killing:
                attempt.kill()
            if not attempt.running:
                del self._busy_slots[slot]
                self._record(run, attempt.finish(stopping=self._stopping))
            elif self._stopping:
                attempt.ask_to_stop()

    def _fill_free_slots(self) -> None:
        free_slots = [slot for slot in range(len(self._slot_gpus)) if slot not in self._busy_slots]
        for run in self._pending():
            if not free_slots:
                return
            slot = free_slots[0]
            try:
                attempt = self._start(run, self._slot_gpus[slot])
            except (OSError, InputError) as error:
                self._record(run, Outcome("failed", str(error)))
                continue
            if attempt:
                self._busy_slots[slot] = (run, attempt)
                free_slots.remove(slot)

    def _start(self, run: SweepRun, gpus: list[str]) -> Attempt | None:
        """Starts an attempt. Returns None if another process has the run, or has finished it meanwhile."""
        log = claim(run.path)
        if log is None:
            run.status = "in use"
            return None
        with log:
            if _is_finished(run.path, run.config):
                run.status = "finished"
                return None
            run.status = "running"
            return Attempt(run.path, run.config, log, self._ranks, gpus)

    def _record(self, run: SweepRun, outcome: Outcome) -> None:
        run.status = outcome.status
        run.cause = outcome.cause
        if outcome.status == "failed":
            with contextlib.suppress(InputError):  # the disk may be full; the cause is still shown
                write_failure(run.path, outcome.cause)

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        """Lets the first signal stop every run with a checkpoint, and a Ctrl-C after it kill them."""

        def handle(number: int, frame: object) -> None:
            # `timeout` and Slurm may deliver one SIGTERM twice, so only Ctrl-C counts as a second signal.
            if self._stopping and number == signal.SIGINT:
                self._killing = True
            self._stopping = True

        earlier_handlers = {
            number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)
