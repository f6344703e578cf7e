"""Follows one start of a launcher, and the ranks that it starts on this host.

An orchestrator, such as Docker or Kubernetes, sends one SIGTERM and reads one exit status. A launcher that got the
signal would kill its ranks before they have their checkpoint, and it gives the same status for a stop as for a crash.
So the signal is passed to the ranks themselves, and the run's summary tells how the job ended.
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

from hvd_rl.cluster.host import is_acting_rank
from hvd_rl.errors import STOPPED_STATUS, InputError
from hvd_rl.runs.rank_marks import run_held_by
from hvd_rl.runs.remote_sync.held_back import is_held_back
from hvd_rl.runs.summary_file import reached_its_return, read_summary

_POLL_SECONDS = 0.25
_SEARCH_SECONDS = 2  # between two searches for a learner, while only acting ranks are known
_LINGER_SECONDS = 5  # for the command to end by itself once its ranks have; sshd never does
# From `end_soon` until the launcher is signalled, and until all is killed. horovodrun gives its ranks 5 s in between.
_SIGNAL_LAUNCHER_SECONDS = 3
_KILL_SECONDS = 10
_PR_SET_CHILD_SUBREAPER = 36


class Signals:
    """Notes the signals that this process gets from now on."""

    def __init__(self) -> None:
        self.preempted = False
        self.any = False
        signal.signal(signal.SIGTERM, self._note)
        signal.signal(signal.SIGINT, self._note)  # the terminal sends Ctrl-C to the command too

    def _note(self, number: int, _: object) -> None:
        self.any = True
        self.preempted |= number == signal.SIGTERM


class Attempt:
    """Starts the command. The caller has to `poll` until it has ended."""

    def __init__(self, command: Sequence[str], signals: Signals, stderr: int | None = None) -> None:
        # MPI's daemon leaves its parent. As their reaper, this process still has its ranks for descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._started_at = time.time()
        # A shell hands its children on through `exec`, such as a licence server or the `tee` of a log.
        self._bystanders = set(psutil.Process().children())
        self._signals = signals
        self._ranks: set[psutil.Process] = set()
        self._signalled_ranks: set[psutil.Process] = set()
        self._run_folder: Path | None = None  # of the latest job
        self._next_search_at = 0.0
        self._signal_command_at = 0.0
        self._ending_since: float | None = None
        try:
            self._child = subprocess.Popen(command, stderr=stderr)
        except OSError as error:
            raise InputError(f"{command[0]}: cannot be run: {error.strerror}.") from None

    def poll(self, other_child: subprocess.Popen | None = None) -> int | None:
        """Waits a moment, and returns the status to exit with if the command has ended.

        Until then it passes a preemption on. `other_child` is one whose status the caller collects.
        """
        _reap_orphans([child.pid for child in (self._child, other_child) if child])
        status = self._child.poll()
        if status is None:
            self._find_ranks()
            if self._ending_since is not None:
                self._press_to_end(time.monotonic() - self._ending_since)
            elif self._signals.preempted:
                self._pass_preemption_on()
            time.sleep(_POLL_SECONDS)
            return None
        if self._is_unfinished(status):
            return STOPPED_STATUS
        return 128 - status if status < 0 else status  # as a shell reports death by a signal

    def stop_ranks(self) -> bool:
        """Signals each known rank once, and returns whether there is any. One is enough, as it tells the others."""
        for rank in self._ranks - self._signalled_ranks:
            self._signalled_ranks.add(rank)
            with contextlib.suppress(psutil.Error):
                rank.terminate()
        return bool(self._ranks)

    def end_soon(self) -> None:
        """Ends the command within seconds, with a checkpoint if its ranks can still take one."""
        self._ending_since = time.monotonic()

    def kill_leftovers(self) -> None:
        for process in self._descendants():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _descendants(self) -> list[psutil.Process]:
        """Returns the processes that the command has started, also those that have lost their parent."""
        descendants = []
        for child in psutil.Process().children():
            if child not in self._bystanders:
                with contextlib.suppress(psutil.Error):
                    descendants += [child, *child.children(recursive=True)]
        return descendants

    def _press_to_end(self, seconds: float) -> None:
        self.stop_ranks()
        if seconds > _KILL_SECONDS:
            self.kill_leftovers()
        elif seconds > _SIGNAL_LAUNCHER_SECONDS and self._signal_command_at != math.inf:
            self._signal_command()

    def _find_ranks(self) -> None:
        """Looks for descendants that hold a run folder or only act, unless a living one is known with its folder."""
        self._ranks = {rank for rank in self._ranks if _is_alive(rank)}
        if self._ranks and (self._run_folder or time.monotonic() < self._next_search_at):
            return
        self._next_search_at = time.monotonic() + _SEARCH_SECONDS
        for process in self._descendants():
            if is_acting_rank(process.pid):
                self._ranks.add(process)
            with contextlib.suppress(psutil.Error):
                for file in process.open_files():
                    if run_folder := run_held_by(Path(file.path)):
                        self._ranks.add(process)
                        self._run_folder = run_folder

    def _pass_preemption_on(self) -> None:
        """Signals the ranks, and the command itself when no rank is left."""
        if self.stop_ranks():
            self._signal_command_at = time.monotonic() + _LINGER_SECONDS
        elif time.monotonic() > self._signal_command_at:
            self._signal_command()

    def _signal_command(self) -> None:
        self._signal_command_at = math.inf
        self._child.terminate()

    def _is_unfinished(self, status: int) -> bool:
        """Returns whether the command, which ended with this status, has left work that it would resume."""
        summary = self._new_summary()
        if summary and is_held_back(summary):
            return True
        if status == 0:  # a script may take a stopped job for done, but not one that a preemption cut short
            return self._signals.preempted and summary is not None and summary.get("stop_reason") == "SIGTERM"
        if summary:
            if summary["status"] == "failed":
                return False
            if summary["status"] == "stopped" and not reached_its_return(summary):
                return True
        return self._signals.preempted

    def _new_summary(self) -> dict[str, Any] | None:
        """Returns the run's summary if this command wrote it. A job that is refused leaves an earlier one in place."""
        if self._run_folder is None:
            return None
        summary = read_summary(self._run_folder)
        if summary and (self._run_folder / "summary.json").stat().st_mtime > self._started_at:
            return summary
        return None


def _reap_orphans(own_children: Sequence[int]) -> None:
    """Collects the adopted processes that have ended."""
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in own_children:
                return
            os.waitpid(ended.si_pid, 0)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
