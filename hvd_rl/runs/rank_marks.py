"""The files by which the ranks of a job find out which of them has died or frozen, and which failed first.

A failed collective does not name the rank at fault. So each rank keeps a file of its own in `RUN/.job`, its mark. It
locks the mark, and the system frees that lock when the rank dies. It also touches the mark all the time, so a stale
mark is a frozen rank's. On a file system without locks, a dead rank too shows only by its stale mark.
"""

import contextlib
import fcntl
import os
import re
import socket
import time
from pathlib import Path
from typing import IO

from hvd_rl.errors import InputError

JOB_FOLDER = ".job"
JOB_ID_LENGTH = 12

_RANK_MARK = re.compile(rf"[0-9a-f]{{{JOB_ID_LENGTH}}}-\d+")
_FAILURE_MARK = re.compile(rf"[0-9a-f]{{{JOB_ID_LENGTH}}}-failed")
_SILENT_SECONDS = 3.0
_DYING_SECONDS = 2.0  # a killed process may close its sockets well before it lets go of its lock
_WRITING_SECONDS = 1.0
_GOING_STALE_SECONDS = _SILENT_SECONDS + 1.0  # a file's time may be rounded to the second


def run_held_by(file: Path) -> Path | None:
    """Returns the run folder if `file` is a mark, which a rank keeps open. Otherwise it returns None."""
    is_mark = file.parent.name == JOB_FOLDER and _RANK_MARK.fullmatch(file.name)
    return file.parents[1] if is_mark else None


class RankMarks:
    """One rank's view of its job's marks in a run folder."""

    def __init__(self, run: Path, job_id: str, rank: int) -> None:
        self._run = run
        self._job_id = job_id
        self._rank = rank
        self._open_files = contextlib.ExitStack()
        self._other_ranks: list[int] = []
        self._other_ranks_on_host: list[int] = []
        self.has_locks = False  # some cluster file systems have none

    def sign_in(self) -> None:
        """Creates this rank's mark, and locks it until `close`."""
        try:
            (self._run / JOB_FOLDER).mkdir(parents=True, exist_ok=True)
            mark = self._open_files.enter_context(self._mark(self._rank).open("w"))
        except OSError as error:
            raise InputError(f"{self._run}: cannot be used as a run folder: {error.strerror}.") from None
        with contextlib.suppress(OSError):
            _lock_at_once(mark)
            self.has_locks = True

    def visible_ranks(self, size: int) -> list[int]:
        """Returns the ranks whose marks this rank can see. All `size` ranks must have signed in."""
        return [rank for rank in range(size) if self._mark(rank).exists()]

    def watch(self, ranks: list[int], hosts: list[str]) -> None:
        """Names the ranks whose fate this rank can tell. `hosts` has the host of every rank of the job."""
        self._other_ranks = [rank for rank in ranks if rank != self._rank]
        self._other_ranks_on_host = [rank for rank in self._other_ranks if hosts[rank] == hosts[self._rank]]

    def remove_those_of_other_jobs(self) -> None:
        """Removes the marks that killed or failed jobs have left."""
        for file in list((self._run / JOB_FOLDER).iterdir()):
            is_mark = _RANK_MARK.fullmatch(file.name) or _FAILURE_MARK.fullmatch(file.name)
            if is_mark and not file.name.startswith(self._job_id):
                file.unlink(missing_ok=True)

    def pulse(self) -> None:
        """Shows the other ranks that this process still runs."""
        with contextlib.suppress(OSError):
            os.utime(self._mark(self._rank))

    def first_to_fail(self) -> bool:
        """Returns True on one rank only, so that the first cause is the one that is shown and kept."""
        try:
            with self._mark("failed").open("x") as mark:
                mark.write(_network_identity())
        except FileExistsError:
            return False
        except OSError:
            pass  # a full disk must not hide the cause
        return True

    def first_failed_elsewhere(self) -> bool:
        """Returns whether the first failure may have been on another host, whose output may not reach the launcher.

        After a cut link the ranks fail at the same moment, so the mark may not have its text yet.
        """
        deadline = time.monotonic() + _WRITING_SECONDS
        try:
            while not (identity := self._mark("failed").read_text()) and time.monotonic() < deadline:
                time.sleep(0.05)
        except OSError:
            return False
        return identity != _network_identity()

    def killed_rank(self) -> str | None:
        """Returns a message that names a rank of this host which ended without signing out, if there is one.

        It does not wait, and it never names a rank that is alive.
        """
        for rank in self._other_ranks_on_host:
            with contextlib.suppress(OSError), self._mark(rank).open("r+") as mark:
                _lock_at_once(mark)
                has_signed_out = os.fstat(mark.fileno()).st_nlink == 0
                if not has_signed_out:
                    return _died(rank)
        return None

    def lost_rank(self) -> str | None:
        """After a collective has failed, returns a message that names the dead or frozen rank, if it is known."""
        deadline = time.monotonic() + (_DYING_SECONDS if self.has_locks else _GOING_STALE_SECONDS)
        with contextlib.suppress(OSError):
            while self._other_ranks and time.monotonic() < deadline:
                self.pulse()
                if loss := self._dead_rank() or self._silent_rank():
                    return loss
                time.sleep(0.05)
        return None

    def sign_out(self) -> None:
        """Removes this rank's mark. That comes before `close`, so that nobody takes the rank for killed."""
        self._mark(self._rank).unlink(missing_ok=True)

    def close(self) -> None:
        self._open_files.close()

    def _mark(self, name: int | str) -> Path:
        return self._run / JOB_FOLDER / f"{self._job_id}-{name}"

    def _dead_rank(self) -> str | None:
        for rank in self._other_ranks:
            with self._mark(rank).open("r+") as mark:
                try:
                    _lock_at_once(mark)
                except OSError:
                    continue  # the rank holds its lock, or there are no locks to tell by
                has_signed_out = os.fstat(mark.fileno()).st_nlink == 0
                if not has_signed_out:
                    return _died(rank)
        return None

    def _silent_rank(self) -> str | None:
        now = self._mark(self._rank).stat().st_mtime  # by the file server's clock, as the other marks are
        for rank in self._other_ranks:
            if now - self._mark(rank).stat().st_mtime <= _SILENT_SECONDS:
                continue
            if self.has_locks:
                return f"Rank {rank} stopped answering: it is frozen, or its host is cut off."
            return f"Rank {rank} died or stopped answering."
        return None


def _lock_at_once(file: IO[str]) -> None:
    """Raises BlockingIOError if another process holds the lock, and another OSError where there are no locks."""
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _died(rank: int) -> str:
    return f"Rank {rank} died. If it was killed, the host may have run out of memory."


def _network_identity() -> str:
    """Returns the host's name and network namespace, because containers may share the name and not the links."""
    return socket.gethostname() + os.path.realpath("/proc/self/ns/net").rpartition("/")[2]
