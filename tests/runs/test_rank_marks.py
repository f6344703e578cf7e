"""Ranks that lose their link fail at the same moment, and one of them still has to say so."""

import time

import pytest

from hvd_rl.runs import rank_marks
from hvd_rl.runs.rank_marks import RankMarks

JOB_ID = "0123456789ab"


@pytest.fixture
def ranks(tmp_path):
    pair = [RankMarks(tmp_path, JOB_ID, rank) for rank in (0, 1)]
    for marks in pair:
        marks.sign_in()
        marks.watch([0, 1], hosts=["alpha", "beta"])
    yield pair
    for marks in pair:
        marks.close()


@pytest.mark.parametrize(("text", "elsewhere"), [("beta", True), ("alpha", False), ("", True)])
def test_a_failure_whose_mark_is_still_empty_is_placed_by_its_text(
    ranks, tmp_path, monkeypatch, text, elsewhere
):
    mark = tmp_path / ".job" / f"{JOB_ID}-failed"
    mark.touch()
    monkeypatch.setattr(rank_marks, "_network_identity", lambda: "alpha")
    monkeypatch.setattr(rank_marks, "_WRITING_SECONDS", 0.05)
    monkeypatch.setattr(time, "sleep", lambda _: mark.write_text(text))
    assert not ranks[0].first_to_fail()
    assert ranks[0].first_failed_elsewhere() == elsewhere


def test_a_rank_that_signs_out_while_its_mark_is_examined_has_not_died(ranks, monkeypatch):
    lock_at_once = rank_marks._lock_at_once

    def lock_after_the_rank_has_left(mark):
        ranks[1].sign_out()
        ranks[1].close()
        lock_at_once(mark)

    monkeypatch.setattr(rank_marks, "_lock_at_once", lock_after_the_rank_has_left)
    assert ranks[0].lost_rank() is None
