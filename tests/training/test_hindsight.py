"""Hindsight replay, from the actor's rows to learned values."""

import itertools
import json

import numpy as np
import pytest

import hvd_rl
from hvd_rl.ops.check_env import check_env
from tests.support.agents import AGENTS
from tests.support.jobs import SUPPORT, train, train_each
from tests.support.marks import slow

HINDSIGHT = "replay.hindsight_goals=4"


def env(name="BitFlipping", **kwargs):
    factory = f"env.factory={SUPPORT / 'goal_envs.py'}:{name}"
    return [factory, f"env.kwargs={json.dumps(kwargs)}", "actors.processes=1"]


@pytest.mark.parametrize(
    ("agent", "ends_at_goal", "more"),
    [
        ("dqn", True, ["agent.n_step=3"]),
        slow("dqn", False, ["replay.prioritized=true"]),
        slow("c51", True, ["agent.value_min=-2", "agent.value_max=0", "replay.capacity=300"]),
        slow("bbf", True, ["agent.value_min=-2", "agent.value_max=0", "agent.reset_period_updates=2000"]),
    ],
)
def test_relabelling_keeps_the_exact_values(agent, ends_at_goal, more, tmp_path):
    """Of two bits, a flip that reaches the goal is worth 0. Each further flip costs 1, discounted by 0.5."""
    preset, overrides = AGENTS[agent]
    settings = [*overrides, *env(bits=2, ends_at_goal=ends_at_goal), HINDSIGHT, "train.env_steps=1800", *more]
    train(tmp_path, *settings, "env.max_episode_steps=2", preset=preset)
    pairs = [
        pair for pair in itertools.product([[0, 0], [0, 1], [1, 0], [1, 1]], repeat=2) if pair[0] != pair[1]
    ]
    states, goals = np.int8(pairs).transpose(1, 0, 2)
    q = hvd_rl.load_policy(tmp_path).q_values(
        {"observation": states, "achieved_goal": states, "desired_goal": goals}
    )
    distances = ((states[:, None] ^ np.eye(2, dtype=np.int8)) != goals[:, None]).sum(axis=-1)
    assert q[:, :2] == pytest.approx(np.array([0, -1, -1.5])[distances], abs=0.12)


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("ppo", env(), "ppo has no replay to relabel"),
        ("r2d2", env(), "have seen the real goal"),
        ("dqn", ["env.id=CartPole-v1"], "needs a Dict observation whose keys achieved_goal and desired_goal"),
        ("dqn", env(reward_scale=2), "step gave a reward of -2, and compute_reward gives -1"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(preset, overrides, message):
    with pytest.raises(hvd_rl.InputError, match=message):
        check_env(hvd_rl.load_config(preset, [*overrides, HINDSIGHT]), seconds=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["sac", "td3"])
def test_a_goal_that_chance_hardly_reaches_is_learned_on_two_ranks(preset, tmp_path):
    settings = [
        *env("Reach"),
        HINDSIGHT,
        "agent.hidden_units=[64,64]",
        "agent.gamma=0.8",
        "train.batch_size=128",
    ]
    settings += ["train.warmup_env_steps=1000", "optimizer.learning_rate=2e-3", "evaluation.episodes=50"]
    halves = [(preset, [*settings, f"train.env_steps={steps}"], tmp_path) for steps in (4000, 12_000)]
    _, summary = train_each(halves, ranks=2)
    assert summary["replay_restored"] == 4000
    assert summary["eval_return"] >= 0.9


def test_check_env_plays_a_goal_env():
    report = check_env(hvd_rl.load_config("dqn", [*env(), HINDSIGHT]), seconds=0.2)
    assert report["seeding"] == "obeyed"
