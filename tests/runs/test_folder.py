"""The lock that keeps a second job out of a run folder, and the marks that show which rank is lost."""

import errno
import fcntl
import os
import threading
import time
from types import SimpleNamespace

import pytest

from hvd_rl.errors import InputError
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.rank_marks import RankMarks

JOB_ID = "0123456789ab"


def claim(path):
    only_rank = SimpleNamespace(rank=0, size=1, gather=lambda value: [value])
    folder = RunFolder(path)
    try:
        folder.claim(SimpleNamespace(ranks=only_rank, run_here=lambda work: work()))
    except InputError:
        folder.release()
        raise
    return folder


@pytest.fixture
def plain_lock(tmp_path):
    """Yields the folder's lock file, held with a plain flock as earlier releases hold it."""
    (tmp_path / ".job").mkdir()
    with (tmp_path / ".job/lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


@pytest.fixture
def two_ranks(tmp_path):
    ranks = [RankMarks(tmp_path, JOB_ID, rank) for rank in (0, 1)]
    for marks in ranks:
        marks.sign_in()
        marks.watch([0, 1], hosts=["alpha", "alpha"])
    yield ranks
    for marks in ranks:
        marks.close()


def remove_locks(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_a_job_of_an_earlier_release_keeps_this_one_out(tmp_path, plain_lock):
    with pytest.raises(InputError, match="another job is running"):
        claim(tmp_path)


def test_a_job_that_is_just_ending_is_waited_for(tmp_path, plain_lock):
    threading.Timer(0.3, plain_lock.close).start()
    folder = claim(tmp_path)
    assert folder.is_owner
    folder.release()


def test_this_job_keeps_one_of_an_earlier_release_out_until_it_ends(tmp_path):
    folder = claim(tmp_path)
    with (tmp_path / ".job/lock").open("a") as file:
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        folder.release()
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_killed_job_does_not_block_the_next(tmp_path, monkeypatch, code):
    remove_locks(monkeypatch, code)
    never_released = claim(tmp_path)
    folder = claim(tmp_path)
    assert folder.is_owner
    assert not list(tmp_path.glob(f".job/{never_released.job_id}-*"))


def test_a_folder_that_was_made_and_never_used_is_removed(tmp_path):
    claim(tmp_path / "runs/new").release()
    assert not list(tmp_path.iterdir())


def test_a_rank_that_ends_without_signing_out_has_died(two_ranks):
    first, second = two_ranks
    assert first.killed_rank() is None
    second.close()
    assert first.killed_rank().startswith("Rank 1 died")
    assert first.lost_rank().startswith("Rank 1 died")
    second.sign_out()
    assert first.killed_rank() is None


def test_a_rank_whose_mark_is_stale_has_stopped_answering(tmp_path, two_ranks):
    os.utime(tmp_path / f".job/{JOB_ID}-1", (0, 0))
    assert two_ranks[0].lost_rank().startswith("Rank 1 stopped answering")


@pytest.mark.parametrize("lost", [1, 2])
def test_without_locks_the_rank_that_is_named_is_the_one_that_died(tmp_path, monkeypatch, lost):
    remove_locks(monkeypatch, errno.ENOLCK)
    ranks = [RankMarks(tmp_path, JOB_ID, rank) for rank in range(3)]
    for marks in ranks:
        marks.sign_in()
        marks.watch([0, 1, 2], hosts=["alpha"] * 3)
    ranks.pop(lost).close()
    asking, also_alive = ranks
    sleep = time.sleep

    def sleep_while_the_other_rank_runs(seconds):
        sleep(seconds)
        also_alive.pulse()

    monkeypatch.setattr(time, "sleep", sleep_while_the_other_rank_runs)
    assert asking.lost_rank() == f"Rank {lost} died or stopped answering."
    for marks in ranks:
        marks.close()


def test_only_one_rank_is_the_first_to_fail(two_ranks):
    assert [marks.first_to_fail() for marks in two_ranks] == [True, False]
