"""Runs a launcher on behalf of an orchestrator, such as Docker, Kubernetes or SageMaker.

An orchestrator sends one SIGTERM and reads one exit status. A launcher that got the signal would kill its ranks before
they have their checkpoint, and it gives the same status for a stop as for a crash. So the supervisor passes the signal
to the ranks themselves, and reads from the run's summary how the job ended.
"""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from hvd_rl.errors import STOPPED_STATUS, InputError
from hvd_rl.runs.rank_marks import run_held_by
from hvd_rl.runs.remote_sync.held_back import is_held_back
from hvd_rl.runs.summary_file import reached_its_return, read_summary

_POLL_SECONDS = 0.25
_LINGER_SECONDS = 5  # for the command to end by itself once its ranks have; sshd never does
_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: Sequence[str]) -> int:
    """Runs the command, and returns the status to exit with."""
    # MPI's daemon leaves its parent. As their reaper, this process still has its ranks for descendants.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return _Supervisor().run(command)


class _Supervisor:
    """Follows one command, and the ranks that it starts on this host."""

    def __init__(self) -> None:
        self._started_at = time.time()
        self._preempted = False
        self._ranks: set[psutil.Process] = set()
        self._signalled_ranks: set[psutil.Process] = set()
        self._run_folder: Path | None = None  # of the latest job
        self._signal_command_at = 0.0

    def run(self, command: Sequence[str]) -> int:
        signal.signal(signal.SIGTERM, self._note_preemption)
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends Ctrl-C to the command too
        try:
            child = subprocess.Popen(command)
        except OSError as error:
            raise InputError(f"{command[0]}: cannot be run: {error.strerror}.") from None
        status = self._wait_for(child)
        if self._is_unfinished(status):
            return STOPPED_STATUS
        if status < 0:
            return 128 - status  # as a shell reports death by a signal
        return status

    def _note_preemption(self, *_: object) -> None:
        self._preempted = True

    def _wait_for(self, child: subprocess.Popen) -> int:
        """Returns the command's status once it has ended. Until then it passes a preemption on."""
        while True:
            status = _reap(child.pid)
            if status is not None:
                child.returncode = status
                return status
            self._find_ranks()
            if self._preempted:
                self._pass_preemption_on(child)
            time.sleep(_POLL_SECONDS)

    def _find_ranks(self) -> None:
        """Looks for descendants that hold a run folder, unless a rank that was found earlier is still alive."""
        self._ranks = {rank for rank in self._ranks if _is_alive(rank)}
        if self._ranks:
            return
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                for file in process.open_files():
                    if run_folder := run_held_by(Path(file.path)):
                        self._ranks.add(process)
                        self._run_folder = run_folder

    def _pass_preemption_on(self, child: subprocess.Popen) -> None:
        """Signals each known rank once, and the command itself when no rank is left.

        It does no harm to miss a rank, since any one of them tells the others.
        """
        for rank in self._ranks - self._signalled_ranks:
            self._signalled_ranks.add(rank)
            with contextlib.suppress(psutil.Error):
                rank.terminate()
        if self._ranks:
            self._signal_command_at = time.monotonic() + _LINGER_SECONDS
        elif time.monotonic() > self._signal_command_at:
            self._signal_command_at = math.inf
            os.kill(child.pid, signal.SIGTERM)

    def _is_unfinished(self, status: int) -> bool:
        """Returns whether the command, which ended with this status, has left work that it would resume."""
        summary = self._new_summary()
        if summary and is_held_back(summary):
            return True
        if status == 0:  # a script may take a stopped job for done, but not one that a preemption cut short
            return self._preempted and summary is not None and summary.get("stop_reason") == "SIGTERM"
        if summary:
            if summary["status"] == "failed":
                return False
            if summary["status"] == "stopped" and not reached_its_return(summary):
                return True
        return self._preempted

    def _new_summary(self) -> dict[str, Any] | None:
        """Returns the run's summary if this command wrote it. A job that is refused leaves an earlier one in place."""
        if self._run_folder is None:
            return None
        summary = read_summary(self._run_folder)
        if summary and (self._run_folder / "summary.json").stat().st_mtime > self._started_at:
            return summary
        return None


def _reap(child_pid: int) -> int | None:
    """Collects the processes that have ended, orphans included. Returns the child's status if it is one of them."""
    while True:
        pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return None
        if pid == child_pid:
            return os.waitstatus_to_exitcode(wait_status)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
