"""Logs inside a zip archive."""

import shutil
import stat
import zipfile

import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.datasets.archives import unpacked
from tests.datasets.samples import SAMPLES, copy_of, digest_of, expected

RLLIB = "rllib_json_cartpole_lz4"


def zipped(name, folder):
    return shutil.make_archive(folder / "log", "zip", SAMPLES, name)


def archive_of(file, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file, "w", compression) as archive:
        for member, data in members.items():
            archive.writestr(member, data)
    return file


@pytest.mark.parametrize("name", [RLLIB, "minari_hdf5_cartpole", "dopamine_shaped"])
def test_an_archive_is_the_same_dataset_as_its_files(tmp_path, name):
    assert digest_of(zipped(name, tmp_path)) == digest_of(tmp_path) == expected(name)["recoverable"]["digest"]
    assert open_dataset(tmp_path).fingerprint == open_dataset(SAMPLES / name).fingerprint


def test_an_archive_beside_its_own_files_does_not_double_them(tmp_path):
    zipped(RLLIB, tmp_path)
    copy_of(RLLIB, tmp_path)
    assert digest_of(tmp_path) == expected(RLLIB)["recoverable"]["digest"]
    assert open_dataset(tmp_path).warnings == []


def test_an_unpacked_file_that_has_changed_is_unpacked_again(tmp_path):
    zipped(RLLIB, tmp_path)
    file = next(unpacked(tmp_path / "log.zip").rglob("output*"))
    file.write_text(file.read_text().replace("1.0", "2.0"))
    assert digest_of(tmp_path) == expected(RLLIB)["recoverable"]["digest"]


def test_an_npz_is_read_under_any_name_and_from_inside_an_archive(tmp_path):
    np.savez(tmp_path / "a.npz", obs=[1.0], actions=[0], rewards=[7], terminals=[1], timeouts=[0])
    archive_of(tmp_path / "outer.zip", {"a.npz": (tmp_path / "a.npz").read_bytes()}, zipfile.ZIP_STORED)
    for file in (tmp_path / "outer.zip", (tmp_path / "a.npz").rename(tmp_path / "arrays.zip")):
        assert [step.reward for step in open_dataset(file).transitions()] == [7]


LINK = zipfile.ZipInfo("log.json")
LINK.external_attr = stat.S_IFLNK << 16


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../log.json": "{}"}, "lies outside the archive"),
        ({"..\\log.json": "{}"}, "lies outside the archive"),
        ({LINK: "other.json"}, "is a link"),
        ({"a/log.json": "{}", "a//log.json": "{}"}, "twice"),
        ({"notes.txt": "nothing"}, "holds no dataset in a known format"),
        ({"inner.zip": b"PK\x05\x06" + bytes(18)}, "further zip archives"),
        ({"data": "{}", "_stable_baselines3_version": "2"}, "Stable-Baselines3 model"),
    ],
)
def test_an_odd_archive_is_refused(tmp_path, members, message):
    with pytest.raises(InputError, match=f"log.zip: .*{message}"):
        open_dataset(archive_of(tmp_path / "log.zip", members))


def test_an_archive_that_would_grow_a_thousandfold_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"would grow from .* to 70,000,000 bytes"):
        open_dataset(archive_of(tmp_path / "log.zip", {"log.json": bytes(70_000_000)}))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data.replace(b"1,0,7", b"1,0,8")])
def test_a_damaged_archive_is_refused(tmp_path, damage):
    file = archive_of(tmp_path / "log.zip", {"log.csv": "x,action,reward\n1,0,7\n"}, zipfile.ZIP_STORED)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match="damaged or cut short"):
        open_dataset(file)
