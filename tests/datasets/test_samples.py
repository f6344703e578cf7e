"""Files from each format's own writer, against what their env logged."""

import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import SAMPLES, digest, digest_of, expected

NAMES = sorted(path.parent.name for path in SAMPLES.glob("*/expected.json"))
LOSSLESS = [name for name in NAMES if "jpeg" not in name and "jax" not in name]


@pytest.mark.parametrize("name", LOSSLESS)
def test_every_recoverable_transition_is_read(name):
    assert digest_of(SAMPLES / name) == expected(name)["recoverable"]["digest"]


@pytest.mark.parametrize("name", ["dopamine_pong", "dopamine_pong_dqnreplay", "rlds_rlu_atari_pong"])
def test_frames_stack_as_the_logging_agent_saw_them(name):
    def stacked(episode):
        frames = np.pad(episode.observations[0].reshape(-1, 84, 84), [(3, 0), (0, 0), (0, 0)])
        stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0)
        for t in range(episode.lead, len(episode.actions)):
            ends = episode.terminated and t == len(episode.actions) - 1
            yield stacks[t], episode.actions[t], episode.rewards[t], stacks[t + 1], ends

    dataset = open_dataset(SAMPLES / name)
    assert dataset.frame_stack == 4
    steps = (step for episode in dataset.episodes() for step in stacked(episode))
    assert digest(steps) == expected(name)["recoverable"]["digest_stack4"]


@pytest.mark.parametrize("name", [name for name in NAMES if "jpeg" in name])
def test_jpeg_frames_are_close_to_the_true_ones(name):
    (episode,) = open_dataset(SAMPLES / name).episodes()
    with np.load(SAMPLES / "_truth" / "pong.npz") as truth:
        error = np.abs(episode.observations[0].astype(int) - truth["obs_0"])
        assert episode.actions.tolist() == truth["act_0"].tolist()
    assert error.max() <= 40 and error.mean() < 0.6


def test_the_dopamine_jax_buffer_is_refused_with_its_reason():
    with pytest.raises(InputError, match="lacks the last step of every episode"):
        open_dataset(SAMPLES / "dopaminejax_cartpole")


def test_atari_last_steps_can_be_read_as_plain_rlds():
    plain = expected("rlds_rlu_atari_pong")["plain_rlds_reading"]["digest"]
    assert digest_of(SAMPLES / "rlds_rlu_atari_pong", last_step="observation") == plain


@pytest.mark.parametrize("name", [name for name in LOSSLESS if "pong" not in name])
def test_parts_can_be_read_in_any_order_and_again(name):
    dataset = open_dataset(SAMPLES / name)
    forward = [(episode.id, len(episode)) for episode in dataset.episodes()]
    dropped = dict(dataset.dropped)
    backward = [[(episode.id, len(episode)) for episode in part()] for part in reversed(dataset.parts)]
    assert [episode for part in reversed(backward) for episode in part] == forward
    assert len(set(forward)) == len(forward) and dataset.dropped == dropped
