import os

import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import SAMPLES, copy_of, digest_of, expected


def test_a_list_joins_formats_and_keeps_their_episodes_apart():
    dataset = open_dataset([SAMPLES / "d3rlpy_v2_shaped", SAMPLES / "minari_hdf5_cartpole"])
    assert len({episode.id for episode in dataset.episodes()}) == 24
    assert dataset.action_spec.count == 2


def test_a_glob_chooses_checkpoints():
    name = "dopamine_pong_dqnreplay"
    chosen = str(SAMPLES / name / "replay_logs" / "*_ckpt.1.gz")
    assert digest_of(chosen) == expected(name)["per_checkpoint"]["1"]["digest"]


def test_the_fingerprint_follows_contents_and_settings_but_not_the_place(tmp_path):
    original = open_dataset(SAMPLES / "sb3_cartpole").fingerprint
    copy = copy_of("sb3_cartpole", tmp_path)
    assert open_dataset(copy).fingerprint == original
    assert open_dataset(copy, action_count=3).fingerprint != original
    assert open_dataset(SAMPLES / "sb3_shaped_memopt_wrapped").fingerprint != original


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (SAMPLES / "sb3_cartpol", {}, "Did you mean sb3_cartpole"),
        (SAMPLES / "nothing*", {}, "no file matches"),
        (str(SAMPLES / "*3*_cartpole"), {}, "several formats"),
        ([SAMPLES / "dopamine_pong", SAMPLES / "sb3_cartpole"], {}, "cannot form one dataset"),
        (SAMPLES / "sb3_cartpole", {"action_cont": 2}, "Did you mean action_count"),
        (SAMPLES / "sb3_cartpole", {"action_count": 1}, "the action 1 is outside"),
        (SAMPLES / "rlds_rlu_atari_pong", {"splits": "train"}, "has no split train"),
    ],
)
def test_a_wrong_request_is_explained(path, options, message):
    with pytest.raises(InputError, match=message):
        list(open_dataset(path, **options).episodes())


def test_a_pipe_is_refused_instead_of_awaited(tmp_path):
    os.mkfifo(tmp_path / "log.csv")
    with pytest.raises(InputError, match="is a pipe"):
        open_dataset(tmp_path / "log.csv")
