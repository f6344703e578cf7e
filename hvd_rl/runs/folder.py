"""A job's hold on its run folder: which rank writes there, and the lock that keeps other jobs out."""

import contextlib
import os
import shlex
import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from hvd_rl.atomic import remove_abandoned_drafts
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import host_identity
from hvd_rl.errors import InputError
from hvd_rl.runs import migrations
from hvd_rl.runs.config_file import is_run
from hvd_rl.runs.rank_marks import JOB_FOLDER, JOB_ID_LENGTH, RankMarks

_LOCK_WAIT_SECONDS = 2.0


class RunFolder:
    """The run folder as one rank sees it.

    Hosts may have a folder each under the same path. Of the ranks that see the same folder, the lowest is its
    `owner`, which holds the lock and writes the common files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        # `claim` settles these.
        self.job_id = ""
        self.is_owner = False
        self.is_shared = False  # whether all ranks of the job see this folder
        self.neighbours: list[int] = []  # the ranks that see it, this one among them
        self.marks = RankMarks(path, job_id="", rank=0)

        self._job_folder = path / JOB_FOLDER
        self._lock = FileLock(self._job_folder / "lock", thread_local=False)
        self._new_folders = [folder for folder in (path, *path.parents) if not os.path.exists(folder)]  # noqa: PTH110

    def claim(self, coordinator: Coordinator) -> None:
        """Creates the folder and takes it for this job. All ranks call this together.

        Raises InputError if the folder cannot be written, or if another job is running in it.
        """
        ranks = coordinator.ranks
        self.job_id = ranks.gather(uuid.uuid4().hex[:JOB_ID_LENGTH])[0]
        self.marks = RankMarks(self.path, self.job_id, ranks.rank)
        coordinator.run_here(self.marks.sign_in)
        self.neighbours = self.marks.visible_ranks(ranks.size)
        self.is_shared = len(self.neighbours) == ranks.size
        self.marks.watch(self.neighbours, hosts=ranks.gather(host_identity()))

        def take_ownership_if_lowest() -> None:
            if ranks.rank == self.neighbours[0]:
                self._keep_other_jobs_out()
                self.is_owner = True
                self._clean_up_after_earlier_jobs()

        coordinator.run_here(take_ownership_if_lowest)

    def release(self) -> None:
        """Gives the folder up. If this job made it and never used it, it is removed again."""
        with contextlib.suppress(OSError):
            self.marks.sign_out()
            if self.is_owner and self._new_folders and list(self.path.iterdir()) == [self._job_folder]:
                for file in self._job_folder.iterdir():
                    file.unlink(missing_ok=True)
                for folder in (self._job_folder, *self._new_folders):
                    folder.rmdir()
        self._lock.release()
        self.marks.close()

    def _keep_other_jobs_out(self) -> None:
        # Without locks, filelock would go by whether the file exists, and a killed job would block its own resume.
        if self.marks.has_locks and not _try_lock(self._lock):
            raise InputError(
                f"{self.path}: another job is running in this folder. Choose another --run folder, or "
                f"stop that job with: touch {shlex.quote(str(self.path / 'STOP'))}"
            )

    def _clean_up_after_earlier_jobs(self) -> None:
        remove_abandoned_drafts(self.path)
        migrations.remove_drafts(self.path)
        self.marks.remove_those_of_other_jobs()
        # Outside a run, a STOP file with contents is the user's own, and no request to an earlier job.
        stop_file = self.path / "STOP"
        if stop_file.is_file() and (is_run(self.path) or stop_file.stat().st_size == 0):
            stop_file.unlink(missing_ok=True)

    # Which rank has failed is told by the marks, which only exist once the folder is claimed. See `RankMarks`.

    def pulse(self) -> None:
        self.marks.pulse()

    def first_to_fail(self) -> bool:
        return self.marks.first_to_fail()

    def first_failed_elsewhere(self) -> bool:
        return self.marks.first_failed_elsewhere()

    def killed_rank(self) -> str | None:
        return self.marks.killed_rank()

    def lost_rank(self) -> str | None:
        return self.marks.lost_rank()


def _try_lock(lock: BaseFileLock) -> bool:
    """Returns whether the lock was taken. It waits briefly, since the job that holds it may be just ending."""
    try:
        lock.acquire(timeout=_LOCK_WAIT_SECONDS)
    except Timeout:
        return False
    return True
