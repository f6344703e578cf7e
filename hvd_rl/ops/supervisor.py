"""Stands between an orchestrator and a launcher, which would cut a stop short and hide how the job ended."""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from hvd_rl.errors import STOPPED_STATUS, InputError
from hvd_rl.runs.folder import run_held_by
from hvd_rl.runs.run_files import reached_its_return, read_summary

_POLL_SECONDS = 0.25
_LINGER_SECONDS = 5  # for the command to end by itself once its ranks have; sshd never does
_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: Sequence[str]) -> int:
    """Runs the command, and returns the status to exit with."""
    # MPI's daemon leaves its parent. As their reaper, this process still has its ranks for descendants.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return _Supervisor().run(command)


class _Supervisor:
    def __init__(self) -> None:
        self._started, self._preempted = time.time(), False
        self._ranks: dict[psutil.Process, Path] = {}  # those on this host, with their run folders
        self._run: Path | None = None  # the latest
        self._signalled: set[psutil.Process] = set()
        self._deadline = 0.0  # when the command itself gets the signal

    def run(self, command: Sequence[str]) -> int:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_preempted", True))
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends Ctrl-C to the command too
        try:
            child = subprocess.Popen(command)
        except OSError as error:
            raise InputError(f"{command[0]}: cannot be run: {error.strerror}.") from None
        while (status := _reap(child.pid)) is None:
            self._find_ranks()
            if self._preempted:
                self._stop(child)
            time.sleep(_POLL_SECONDS)
        child.returncode = status
        if status and self._was_stopped():
            return STOPPED_STATUS
        return status if status >= 0 else 128 - status

    def _find_ranks(self) -> None:
        self._ranks = {rank: run for rank, run in self._ranks.items() if _alive(rank)}
        if self._ranks:
            return
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                for run in filter(None, (run_held_by(Path(file.path)) for file in process.open_files())):
                    self._ranks[process] = self._run = run

    def _stop(self, child: subprocess.Popen) -> None:
        """One rank is enough, since it tells the others."""
        for rank in self._ranks.keys() - self._signalled:
            self._signalled.add(rank)
            with contextlib.suppress(psutil.Error):
                rank.terminate()
        if self._ranks:
            self._deadline = time.monotonic() + _LINGER_SECONDS
        elif time.monotonic() > self._deadline:
            self._deadline = math.inf
            os.kill(child.pid, signal.SIGTERM)

    def _was_stopped(self) -> bool:
        """A job that is refused leaves an earlier job's summary in place."""
        summary = self._run and read_summary(self._run)
        if summary and self._run and (self._run / "summary.json").stat().st_mtime > self._started:
            if summary["status"] == "failed":
                return False
            if summary["status"] == "stopped" and not reached_its_return(summary):
                return True
        return self._preempted


def _reap(child: int) -> int | None:
    """Collects every process that has ended, orphans included. The child's status, if it is one of them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
