import json

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.running_rewards import RunningRewards
from hvd_rl.runs.policy_file import policy_path, read_policy
from hvd_rl.specs.rows import GREEDY, NO_STEP, STEP, TERMINAL, Column, row_columns
from tests.programs.one_batch import TASK
from tests.support.jobs import TINY, factory, train, train_each


def after(*rounds):
    """Returns the statistics after these rounds, each a list of (env, kind, reward)."""
    statistics = RunningRewards(0.5, Ranks())
    for round_rows in rounds:
        envs, kind, reward = map(np.array, zip(*round_rows, strict=True))
        statistics.observe(envs, {"kind": kind, "reward": reward})
    return statistics


def test_returns_are_discounted_within_each_envs_episode_across_rounds():
    first = [(0, NO_STEP, 0), (0, STEP, 8), (1, NO_STEP, 0), (1, TERMINAL, -2), (1, NO_STEP, 0)]
    restored = after()
    restored.load_state_dict(json.loads(json.dumps(after(first, [(0, STEP, 40), (1, STEP, 6)]).state_dict())))
    assert restored.return_deviation == pytest.approx(np.std([8, -2, 44, 6]))
    assert restored.return_extremes == (-2, 44)
    assert restored.reward_extremes == (-2, 40)


def test_the_size_of_sparse_rewards_leaves_out_the_zeros():
    assert after([(0, STEP, 0)] * 50 + [(0, STEP, 1), (0, STEP, -7)]).reward_size == pytest.approx(5)


@pytest.mark.parametrize(("reward", "deviation"), [(0, 1), (-50, 50)])
def test_returns_that_never_vary_are_not_blown_up(reward, deviation):
    assert after([(0, NO_STEP, 0), (0, TERMINAL, reward)] * 3).return_deviation == deviation


@pytest.mark.parametrize(("clips_scaled", "expected"), [(True, 0.8 + 0.5 * 1), (False, 0.1 + 0.5 * 0.1)])
def test_a_clip_applies_before_or_after_the_scale(clips_scaled, expected):
    buffer = ReplayBuffer.empty(row_columns(TASK), [16], 1, 3)
    kind = np.array([NO_STEP, STEP, STEP])
    buffer.append(np.zeros(3, int), {"kind": kind, "reward": np.array([0, 8, 40]), "depth": kind != NO_STEP})
    buffer.reward_scale = 0.1
    buffer.clips_scaled_rewards = clips_scaled
    drawn = buffer.transitions(np.array([0]), np.array([1]), 0.5, 2, reward_clip=1)
    assert drawn.columns["reward"] == pytest.approx([expected])


def test_an_n_step_return_ends_before_an_exploratory_action():
    buffer = ReplayBuffer.empty(row_columns(TASK) | {GREEDY: Column((), "bool")}, [16], 1, 3)
    kind = np.array([NO_STEP, STEP, STEP, STEP, TERMINAL])
    rows = {"kind": kind, "reward": np.array([0, 1, 2, -100, 8]), "depth": kind != NO_STEP}
    buffer.append(np.zeros(5, int), rows | {GREEDY: np.array([0, 1, 1, 0, 1], bool)})
    drawn = buffer.transitions(np.zeros(3, int), np.array([1, 2, 3]), 0.5, 3, reward_clip=None).columns
    assert drawn["reward"].tolist() == [1 + 0.5 * 2, 2, -100 + 0.5 * 8]
    assert drawn["discount"].tolist() == [0.25, 0.5, 0]


def saved_moments(run):
    """Returns the count, mean and spread of the returns in a run's latest checkpoint."""
    manifest = json.loads(max(run.glob("checkpoints/*/manifest.json")).read_text())
    return manifest["checkpoint"]["parts"]["reward_normalizer"]["returns"]


def test_a_resumed_run_goes_on_with_the_statistics_of_all_its_steps(tmp_path):
    """Each episode has the returns 1 and 1.5 before the change, and only 0 after it."""
    settings = [*TINY, "agent.normalize_rewards=true", "agent.gamma=0.5", "env.max_episode_steps=2"]
    settings.append("actors.processes=1")
    hvd_rl.train(hvd_rl.load_config("cartpole", settings), tmp_path)
    assert saved_moments(tmp_path) == pytest.approx([256, 1.25, 256 * 0.25**2])
    settings += ["train.env_steps=512", "env.kwargs.sutton_barto_reward=true"]
    hvd_rl.train(hvd_rl.load_config("cartpole", settings), tmp_path, allow_changes=True)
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
    weights, large_weights = (read_policy(policy_path(tmp_path / unit)).weights for unit in ("1", "1024"))
    for name, array in weights.items():
        assert np.array_equal(large_weights[name], 1024 * array if name.startswith("units/") else array), name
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
