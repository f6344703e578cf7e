"""A copy of a dataset is never more readable than its source."""

import os
import shutil
import tempfile

import pytest

from hvd_rl import load_config, open_dataset
from hvd_rl.cli import convert
from tests.support.logs import loaded

FRAME = {
    "email": ["ann@example.invalid"] * 2,
    "x": [1, 2],
    "action": [0, 1],
    "reward": [1, 1],
    "terminated": [1, 1],
}
ROWS = "x,action,reward,terminated / 1,0,1,1 / 2,1,1,1"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Yields an empty folder that gets all caches and temporary files, under the usual umask."""
    folder = tmp_path / "cache"
    folder.mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    umask = os.umask(0o022)
    yield folder
    os.umask(umask)


def modes(folder, pattern):
    """Returns the modes of the files that match, each with that of its folder."""
    return {
        (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) for file in folder.rglob(pattern)
    }


def test_opening_a_frame_leaves_no_copy(cache):
    dataset = open_dataset(FRAME, columns={"ignore": "email"})
    assert [step.observation.tolist() for step in dataset.transitions()] == [[1], [2]]
    assert [file for file in cache.rglob("*") if file.is_file()] == []


def test_the_copy_of_a_frame_that_a_config_names_is_private(cache):
    load_config("offline", {"dataset": {"path": FRAME}})
    assert modes(cache, "*.parquet") == {(0o600, 0o700)}


def test_an_unpacked_archive_and_a_decoded_shard_are_private(cache, table, tmp_path):
    archive = shutil.make_archive(tmp_path / "log", "zip", table(ROWS, "in/log.csv").parent)
    loaded(archive, memory_budget_gb=1e-9)
    assert modes(cache, "*.csv") == modes(cache, "*.bin") == {(0o600, 0o700)}


@pytest.mark.parametrize(
    ("source", "copy"), [(0o600, (0o600, 0o700)), (0o640, (0o600, 0o700)), (0o644, (0o644, 0o755))]
)
def test_a_converted_dataset_is_private_if_its_source_is(cache, table, tmp_path, source, copy):
    file = table(ROWS)
    file.chmod(source)
    convert.command([str(file), str(tmp_path / "out")])
    assert modes(tmp_path / "out", "*") == {copy}
