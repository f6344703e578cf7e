"""Drafts: which are removed, and by whom."""

import signal
import subprocess
import sys

import pytest

from hvd_rl.atomic import remove_abandoned_drafts, staged

WRITER = """
import os, pathlib, sys
from hvd_rl.atomic import staged
with staged(pathlib.Path(sys.argv[1])) as draft:
    if sys.argv[2] == "folder":
        draft.mkdir()
    else:
        draft.touch()
    os.kill(os.getpid(), int(sys.argv[3]))
"""


def write_until(ending, out, kind):
    assert subprocess.run([sys.executable, "-c", WRITER, out, kind, str(ending.value)]).returncode == -ending


def test_sigterm_leaves_no_draft_and_still_ends_the_process(tmp_path):
    write_until(signal.SIGTERM, tmp_path / "out", "folder")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_the_next_writer_removes_what_sigkill_left(tmp_path, kind):
    write_until(signal.SIGKILL, tmp_path / "out", kind)
    assert list(tmp_path.glob(".*.partial"))
    with staged(tmp_path / "other") as draft:
        draft.touch()
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


def test_a_live_draft_and_the_files_of_others_stay(tmp_path):
    theirs = [tmp_path / name for name in ("results.partial", ".notes.partial", ".out.0123abcd.partial")]
    for path in theirs:
        path.mkdir()
    with staged(tmp_path / "out") as draft:
        draft.write_text("whole")
        remove_abandoned_drafts(tmp_path)
    assert (tmp_path / "out").read_text() == "whole"
    assert set(tmp_path.iterdir()) == {*theirs, tmp_path / "out"}
