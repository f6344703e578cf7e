"""Datasets at `hf://` URLs, through the real huggingface_hub."""

import shutil

import pytest

import hvd_rl
from tests.support.jobs import ROOT, TINY, train

SAMPLES = ROOT / "tests/data/datasets"


def write_table(file, reward):
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{reward}-{step // 2},{step},{step % 2},{reward},{step % 2}" for step in range(4)]
    file.write_text("\n".join(["episode,x,action,reward,terminated", *rows]))


def rewards_at(url):
    return [step.reward for step in hvd_rl.open_dataset(url).transitions()]


@pytest.mark.parametrize(
    ("sample", "inside"),
    [
        ("minari_hdf5_cartpole", ""),
        ("minari_hdf5_cartpole", "/test-v0"),
        ("minari_hdf5_cartpole", "/test-v0/data/main_data.hdf5"),
        ("minari_arrow_cartpole", "/test-v0/"),
    ],
)
def test_a_minari_dataset_reads_as_its_local_copy_does(hub, sample, inside):
    repository = shutil.copytree(SAMPLES / sample / "cartpole", hub.root / "farama-minari/cartpole/main")
    (repository / "README.md").write_text("# CartPole\n")
    (repository / ".gitattributes").write_text("*.hdf5 filter=lfs\n")
    remote = hvd_rl.open_dataset(f"hf://datasets/farama-minari/cartpole{inside}")
    assert remote.fingerprint == hvd_rl.open_dataset(SAMPLES / sample / "cartpole/test-v0").fingerprint


def test_revisions_and_patterns_choose_the_files_and_only_changed_ones_are_fetched_again(hub):
    write_table(hub.root / "me/logs/main/data/a.csv", 1)
    write_table(hub.root / "me/logs/main/data/b.csv", 2)
    write_table(hub.root / "me/logs/v1/data/a.csv", 3)
    assert rewards_at("hf://datasets/me/logs/data/*.csv") == [1] * 4 + [2] * 4
    assert rewards_at("hf://datasets/me/logs@v1/**/a.csv") == [3] * 4
    write_table(hub.root / "me/logs/main/data/b.csv", 4)
    hub.downloads.clear()
    assert rewards_at("hf://datasets/me/logs/data") == [1] * 4 + [4] * 4
    assert hub.downloads == ["data/b.csv"]


def test_a_private_dataset_needs_its_token_and_its_copy_is_private_too(hub, tmp_path, monkeypatch):
    write_table(hub.root / "private/logs/main/a.csv", 1)
    with pytest.raises(hvd_rl.InputError, match="HF_TOKEN"):
        hvd_rl.open_dataset("hf://datasets/private/logs/a.csv")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert rewards_at("hf://datasets/private/logs/a.csv") == [1] * 4
    downloads = tmp_path / "cache/hvd_rl/downloads"
    (copy,) = downloads.rglob("a.csv")
    assert (downloads.stat().st_mode & 0o777, copy.stat().st_mode & 0o777) == (0o700, 0o600)


@pytest.mark.parametrize(
    "url", ["datasets/me/logs/b.csv", "datasets/me/logs@v2", "datasets/me", "me/logs", "datasets"]
)
def test_a_url_that_names_no_dataset_is_wrong_input(hub, url):
    write_table(hub.root / "me/logs/main/a.csv", 1)
    with pytest.raises(hvd_rl.InputError, match="hf://datasets/OWNER/NAME"):
        hvd_rl.open_dataset(f"hf://{url}")


def test_a_repository_is_no_mirror(hub, tmp_path):
    with pytest.raises(hvd_rl.InputError, match="can only be read"):
        train(tmp_path / "run", *TINY, "checkpoint.mirror=hf://datasets/me/logs/run")
