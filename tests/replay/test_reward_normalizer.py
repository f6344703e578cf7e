import json

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_normalizer import RewardNormalizer
from hvd_rl.specs.rows import NO_STEP, STEP, TERMINAL, row_columns
from tests.programs.one_batch import TASK
from tests.support.jobs import TINY, factory, train, train_each


def normalized(*rounds):
    """Returns a buffer and its normalizer after these rounds, each a list of (env, kind, reward)."""
    buffer = ReplayBuffer.empty(row_columns(TASK), [16, 16], 1, 3)
    normalizer = RewardNormalizer(buffer, 0.5, Ranks())
    for round_rows in rounds:
        envs, kind, reward = map(np.array, zip(*round_rows, strict=True))
        rows = {"kind": kind, "reward": reward, "depth": kind != NO_STEP}
        buffer.append(envs, rows)
        normalizer.observe(envs, rows)
    return buffer, normalizer


def test_returns_are_discounted_within_each_envs_episode_across_rounds():
    first = [(0, NO_STEP, 0), (0, STEP, 8), (1, NO_STEP, 0), (1, TERMINAL, -2), (1, NO_STEP, 0)]
    buffer, normalizer = normalized(first, [(0, STEP, 40), (1, STEP, 6)])
    deviation = np.std([8, -2, 44, 6])
    drawn = buffer.transitions(np.array([0]), np.array([1]), 0.5, 2, reward_clip=1)
    assert drawn.columns["reward"] == pytest.approx([8 / deviation + 0.5 * 1])  # only the 40 is clipped
    restored_buffer, restored = normalized()
    restored.load_state_dict(json.loads(json.dumps(normalizer.state_dict())))
    assert restored_buffer.reward_scale == buffer.reward_scale


@pytest.mark.parametrize(("reward", "scale"), [(0, 1), (-50, 1 / 50)])
def test_returns_that_never_vary_are_not_blown_up(reward, scale):
    buffer, _ = normalized([(0, NO_STEP, 0), (0, TERMINAL, reward)] * 3)
    assert buffer.reward_scale == scale


def saved_moments(run):
    """Returns the count, mean and spread of the returns in a run's latest checkpoint."""
    manifest = json.loads(max(run.glob("checkpoints/*/manifest.json")).read_text())
    return manifest["checkpoint"]["parts"]["reward_normalizer"]["returns"]


def test_a_resumed_run_draws_rewards_at_the_scale_of_all_its_steps(tmp_path, monkeypatch):
    """Each episode has the returns 1 and 1.5 before the change, and only 0 after it."""
    settings = [*TINY, "agent.normalize_rewards=true", "agent.gamma=0.5", "env.max_episode_steps=2"]
    train(tmp_path, *settings, "actors.processes=1")
    assert saved_moments(tmp_path) == pytest.approx([256, 1.25, 256 * 0.25**2])
    scales = []
    observe = RewardNormalizer.observe

    def record_scale_and_observe(normalizer, envs, rows):
        scales.append(normalizer._buffer.reward_scale)
        observe(normalizer, envs, rows)

    monkeypatch.setattr(RewardNormalizer, "observe", record_scale_and_observe)
    settings += ["actors.processes=1", "train.env_steps=512", "env.kwargs.sutton_barto_reward=true"]
    hvd_rl.train(hvd_rl.load_config("cartpole", settings), tmp_path, allow_changes=True)
    assert scales[0] == pytest.approx(4)
    assert saved_moments(tmp_path) == pytest.approx([512, 0.625, 512 * np.var([1, 1.5, 0, 0])])


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["dqn", "ppo"])
def test_the_unit_of_rewards_changes_no_weight(tmp_path, preset):
    """The units differ by a power of two, so that scaling causes no rounding."""
    (tmp_path / "unit.py").write_text(
        "import gymnasium as gym\n"
        "def make(unit): return gym.wrappers.TransformReward(gym.make('CartPole-v1'), lambda r: r * unit)\n"
    )
    settings = [f"env.factory={tmp_path}/unit.py:make", "actors.processes=1", "train.env_steps=3072"]
    small, large = (
        train(tmp_path / str(unit), *settings, f"env.kwargs.unit={unit}", preset=preset) for unit in (1, 1024)
    )
    assert small["updates"] > 100
    assert small["weights_sha256"] == large["weights_sha256"]
    assert large["train_return"] == pytest.approx(1024 * small["train_return"])


@pytest.mark.slow
def test_the_statistics_are_the_same_on_two_ranks_and_go_on_after_resuming(tmp_path):
    settings = [*factory("TwoRooms"), "actors.processes=3", "actors.envs=3", "train.env_steps=600"]
    train(tmp_path / "one", *settings, preset="dqn")
    train_each([("dqn", settings, tmp_path / "two")], ranks=2)
    assert saved_moments(tmp_path / "two") == pytest.approx(saved_moments(tmp_path / "one"), rel=1e-12)
    train(tmp_path / "two", *settings, "train.env_steps=900", preset="dqn")
    steps, mean, _ = saved_moments(tmp_path / "two")
    assert (steps, mean) == (900, pytest.approx((0.5 * 0.5 + 0.25 * 2) / 1.5, abs=0.08))  # of random play
