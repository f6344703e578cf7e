"""A job's hold on its run folder: who writes there, the lock, and who reports a failure."""

import contextlib
import fcntl
import os
import re
import shlex
import socket
import time
import uuid
from pathlib import Path
from typing import IO, Any

from hvd_rl.atomic import remove_abandoned_drafts
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import host_identity
from hvd_rl.errors import InputError
from hvd_rl.runs.run_files import is_run

# What a killed job leaves: its ranks' marks, and the drafts of release 0.1.0.
_LEFTOVER = re.compile(
    r"\.job/[0-9a-f]{12}-(\d+|failed)|\.(config\.yaml|summary\.json|metrics\.jsonl|(best_)?policy\.npz)\.\d+\.partial"
)
_LOCK_WAIT_SECONDS = 2.0
_SILENT_SECONDS = 3.0
_DYING_SECONDS = 2.0  # a killed process may close its sockets well before it lets go of its lock


def _try_lock(file: IO[Any]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some cluster file systems have no locks
    return True


def run_held_by(file: Path) -> Path | None:
    """The run folder, if this is the file that each of its ranks keeps open."""
    is_mark = file.parent.name == ".job" and re.fullmatch(r"[0-9a-f]{12}-\d+", file.name)
    return file.parents[1] if is_mark else None


def _died(rank: int) -> str:
    return f"Rank {rank} died. If it was killed, the host may have run out of memory."


def _network() -> str:
    """Containers may share a host's name and not its links."""
    return os.path.realpath("/proc/self/ns/net").rpartition("/")[2]


class RunFolder:
    """Of the ranks that see the same folder, the lowest is its owner, and writes the common files."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints, self._jobs = path, path / "checkpoints", path / ".job"
        self.owner = self.shared = False
        self._held = contextlib.ExitStack()
        self._created = [folder for folder in (path, *path.parents) if not os.path.exists(folder)]  # noqa: PTH110
        self._token, self._rank = "", 0
        self._neighbours: list[int] = []
        self._others_on_host: list[int] = []

    def claim(self, coordinator: Coordinator) -> None:
        ranks = coordinator.ranks
        self._token, self._rank = ranks.gather(uuid.uuid4().hex[:12])[0], ranks.rank
        coordinator.each(self._sign_in)
        self._neighbours = [rank for rank in range(ranks.size) if self._file(rank).exists()]
        hosts = ranks.gather(host_identity())
        self._others_on_host = [
            rank for rank in self._neighbours if rank != ranks.rank and hosts[rank] == hosts[ranks.rank]
        ]
        self.shared = len(self._neighbours) == ranks.size
        coordinator.each(lambda: self._lock() if self._neighbours[0] == ranks.rank else None)

    @property
    def job_id(self) -> str:
        return self._token

    @property
    def neighbours(self) -> list[int]:
        """The ranks that see this folder, this one among them."""
        return self._neighbours

    def _file(self, name: int | str) -> Path:
        return self._jobs / f"{self._token}-{name}"

    def _sign_in(self) -> None:
        try:
            self._jobs.mkdir(parents=True, exist_ok=True)
            _try_lock(self._held.enter_context(self._file(self._rank).open("w")))
        except OSError as error:
            raise InputError(f"{self.path}: cannot be used as a run folder: {error.strerror}.") from None

    def _lock(self) -> None:
        lock = self._held.enter_context((self._jobs / "lock").open("a"))
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not _try_lock(lock):
            if time.monotonic() > deadline:
                raise InputError(
                    f"{self.path}: another job is running in this folder. Choose another --run folder, or "
                    f"stop that job with: touch {shlex.quote(str(self.path / 'STOP'))}"
                )
            time.sleep(0.1)
        self.owner = True
        remove_abandoned_drafts(self.path)
        for file in [*self._jobs.iterdir(), *self.path.iterdir()]:
            if _LEFTOVER.fullmatch(str(file.relative_to(self.path))) and not file.name.startswith(
                self._token
            ):
                file.unlink(missing_ok=True)
        stop = self.path / "STOP"
        if stop.is_file() and (is_run(self.path) or not stop.stat().st_size):  # asked of an earlier job
            stop.unlink(missing_ok=True)

    def pulse(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._file(self._rank))

    def first_to_fail(self) -> bool:
        """True for one rank only, so that the first cause is the one that is shown and kept."""
        try:
            with self._file("failed").open("x") as marker:
                marker.write(socket.gethostname() + _network())
        except FileExistsError:
            return False
        except OSError:
            pass  # a full disk must not hide the cause
        return True

    def first_failed_elsewhere(self) -> bool:
        """On another host, whose output may be cut off from the launcher along with its link."""
        with contextlib.suppress(OSError):
            return self._file("failed").read_text() not in ("", socket.gethostname() + _network())
        return False

    def killed_rank(self) -> str | None:
        """Names a rank of this host that has ended without removing its file. It is sure, and does not wait."""
        for rank in self._others_on_host:
            with contextlib.suppress(OSError), self._file(rank).open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file.fileno()).st_nlink:
                    return _died(rank)
        return None

    def lost_rank(self) -> str | None:
        """What became of a rank that shares this folder and no longer answers."""
        others = [rank for rank in self._neighbours if rank != self._rank]
        deadline = time.monotonic() + _DYING_SECONDS
        with contextlib.suppress(OSError):
            while others and time.monotonic() < deadline:
                if fate := self._fate(others):
                    return fate
                time.sleep(0.05)
        return None

    def _fate(self, ranks: list[int]) -> str | None:
        self.pulse()
        for rank in ranks:
            with self._file(rank).open("r+") as file:
                if _try_lock(file):
                    return _died(rank)
        now = self._file(self._rank).stat().st_mtime
        for rank in ranks:
            if now - self._file(rank).stat().st_mtime > _SILENT_SECONDS:
                return f"Rank {rank} stopped answering: it is frozen, or its host is cut off."
        return None

    def release(self) -> None:
        """A folder that this job made and never used is removed again."""
        with contextlib.suppress(OSError):
            self._file(self._rank).unlink(missing_ok=True)
            if self.owner and self._created and [*self.path.iterdir()] == [self._jobs]:
                for file in self._jobs.iterdir():
                    file.unlink(missing_ok=True)
                for folder in (self._jobs, *self._created):
                    folder.rmdir()
        self._held.close()
