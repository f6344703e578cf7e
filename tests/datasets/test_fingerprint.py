"""A dataset keeps its fingerprint across versions, and any change to its files gives another."""

import os

import pytest

from hvd_rl import open_dataset
from hvd_rl.datasets import fingerprint
from hvd_rl.runs.migrations import has_fingerprint

# What version 0.1.0 gives for `large_log`, reading all of it, and as one of over 512 MiB.
WHOLE = "84b0b534835f2bb30aa1d5b3502afeb77ef7cb0ceceee1937da88a8bddcc4bde"
SAMPLED = "49bcf2e8f5df07576224dfd6f84d098ab8f7e899ab9e09c625f7ba4a4190bb2d"


def large_log(file):
    rows = "".join(
        f'{{"obs":[{n}.5],"new_obs":[0.5],"actions":0,"rewards":1,"dones":true}}\n' for n in range(12_000)
    )
    file.write_text(rows)
    return file


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(fingerprint, "_SHA256_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_CLOCK_TICK_SECONDS", -1)


def test_small_data_keeps_the_fingerprint_of_version_0_1_0(tmp_path):
    assert open_dataset(large_log(tmp_path / "log.json")).fingerprint == WHOLE


def test_large_data_is_recognised_by_its_fingerprint_of_version_0_1_0(tmp_path, all_is_large):
    dataset = open_dataset(large_log(tmp_path / "log.json"))
    assert dataset.fingerprint != SAMPLED
    assert has_fingerprint(dataset, SAMPLED)
    assert has_fingerprint(dataset, dataset.fingerprint)
    assert not has_fingerprint(dataset, WHOLE)
    assert not has_fingerprint(dataset, None)


def test_one_reward_changed_in_place_is_noticed_even_with_the_old_date(tmp_path, all_is_large):
    file = large_log(tmp_path / "log.json")
    before = open_dataset(file).fingerprint
    status = file.stat()
    data = file.read_bytes()
    with file.open("r+b") as stream:
        stream.seek(data.index(b'"rewards":1', 20_000))  # between two of the old samples
        stream.write(b'"rewards":2')
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = open_dataset(file)
    assert has_fingerprint(changed, SAMPLED)
    assert not has_fingerprint(changed, before)


def test_an_untouched_file_is_not_digested_twice(tmp_path, all_is_large, monkeypatch):
    file = large_log(tmp_path / "log.json")
    first = fingerprint.whole_digest(file)
    monkeypatch.delattr(fingerprint.hashlib, "file_digest")
    assert fingerprint.whole_digest(file) == first
