"""An agent learns the same in any unit of observation, reward and action."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import hvd_rl
from tests.support import unit_envs
from tests.support.jobs import metrics_of

X = np.array([-0.9, -0.6, -0.3, 0.3, 0.6, 0.9])
GAMMA = 0.99
_QUICK_REPLAY = {
    "train.env_steps": 8000,
    "exploration.decay_env_steps": 4000,
    "agent.target_period_updates": 50,
}
_QUICK_ACTOR = {
    "train.env_steps": 4000,
    "train.warmup_env_steps": 1000,
    "agent.hidden_units": [64, 64],
    "optimizer.learning_rate": 1e-3,
}
SHORTER = {
    "dqn": _QUICK_REPLAY,
    "rainbow": _QUICK_REPLAY,
    "pqn": {"train.env_steps": 20_480, "exploration.decay_env_steps": 10_000},
    "ppo": {"train.env_steps": 20_480},
    "impala": {},
    "sac": _QUICK_ACTOR,
    "td3": _QUICK_ACTOR,
    "offline": {},
    "offline-cql": {"train.updates": 1500},
    "offline-continuous": {"train.updates": 1500, "agent.hidden_units": [64, 64]},
    "offline-td3-bc": {"train.updates": 1500, "agent.hidden_units": [64, 64]},
}


def train(run, preset, env, kwargs=None, **overrides):
    settings = {
        "env.factory": f"{unit_envs.__file__}:{env}",
        "env.kwargs": kwargs or {},
        "actors.processes": 1,
    }
    settings |= {"evaluation.episodes": 2, **SHORTER.get(preset, {})}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    assert hvd_rl.train(hvd_rl.load_config(preset, settings), run)["status"] == "finished"
    return hvd_rl.load_policy(run)


def random_log(env, file, episodes=2000):
    """Writes uniformly random play as flat arrays."""
    env.action_space.seed(0)
    env.reset(seed=0)
    steps = []
    for _ in range(episodes):
        observation, _ = env.reset()
        terminated = truncated = False
        while not (terminated or truncated):
            action = env.action_space.sample()
            successor, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, successor, terminated, truncated))
            observation = successor
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez(
        file, **{name: np.array(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)}
    )
    return str(file)


def assert_solves(folder, preset, task, units, **overrides):
    env = getattr(unit_envs, task)(**units)
    if preset.startswith("offline"):
        overrides["dataset__path"] = random_log(env, folder / "log.npz")
    policy = train(folder / "run", preset, task, units, **overrides)
    observations = env.shown(X, 0)
    if task == "Aim":
        assert env.between_bounds(policy.act(observations)) == pytest.approx(X / 2, abs=0.15)
        return policy
    assert policy.act(observations).tolist() == [0, 0, 0, 1, 1, 1]
    if preset in ("dqn", "rainbow", "pqn", "offline", "cartpole"):
        best_values = policy.q_values(observations).max(axis=1) / env.reward_scale
        assert best_values == pytest.approx([1, 1, 1, *[3 * GAMMA] * 3], abs=0.3)
    return policy


_SCALES = st.floats(-4, 6).map(lambda exponent: 10.0**exponent)
_SHIFTS = st.floats(-1000, 1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "task"),
    [
        *(
            (preset, "Wait")
            for preset in ("dqn", "rainbow", "pqn", "ppo", "impala", "offline", "offline-cql")
        ),
        *(
            (preset, "Aim")
            for preset in ("ppo", "impala", "sac", "td3", "offline-continuous", "offline-td3-bc")
        ),
    ],
)
@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@given(scales=st.tuples(_SCALES, _SCALES, _SCALES), shifts=st.tuples(_SHIFTS, _SHIFTS))
@example(scales=(1e6, 1e-4, 1e6), shifts=(1000, -1000))
@example(scales=(1e-4, 1e6, 1e-4), shifts=(-1000, 1000))
def test_a_preset_solves_a_task_in_any_units(preset, task, scales, shifts):
    units = {"observation_scale": scales[0], "observation_shift": shifts[0], "reward_scale": scales[1]}
    if task == "Aim":
        units |= {"action_scale": scales[2], "action_shift": shifts[1]}
    with tempfile.TemporaryDirectory() as folder:
        assert_solves(Path(folder), preset, task, units)


@pytest.mark.slow
def test_a_benchmarks_preset_fits_another_envs_units_and_range_of_returns(tmp_path):
    units = {"observation_scale": 500.0, "observation_shift": 200.0, "reward_scale": 1e-4}
    quick = {"train__env_steps": 4096, "train__updates_per_env_step": 0.25, "train__batch_size": 64}
    assert_solves(
        tmp_path, "cartpole", "Wait", units, agent__name="rainbow", agent__hidden_units=[32, 32], **quick
    )
    q_means = [line["train/q_mean"] for line in metrics_of(tmp_path / "run") if "train/q_mean" in line]
    assert 1e-4 < q_means[-1] < 3e-4


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["dqn", "rainbow", "pqn"])
def test_a_costly_exploratory_action_does_not_count_against_the_best_policy(tmp_path, preset):
    policy = train(tmp_path, preset, "Ledge", train__env_steps=102_400 if preset == "pqn" else 30_000)
    assert policy.act(np.arange(3)).tolist() == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("pay", [-300.0, 0.002])
def test_a_categorical_range_grows_beyond_every_return_that_was_seen(tmp_path, pay):
    overrides = {"agent__gamma": 0.9, "agent__target_period_updates": 10, "train__env_steps": 20_000}
    policy = train(tmp_path, "rainbow", "Endless", {"pay": pay}, agent__hidden_units=[32, 32], **overrides)
    best_reward = max(pay, pay / 2)
    assert policy.q_values(np.array([0])).max() == pytest.approx(best_reward / (1 - 0.9), rel=0.05)


@pytest.mark.slow
def test_units_follow_a_feature_and_rewards_that_the_warm_up_did_not_show(tmp_path):
    units = {"after": 400, "observation_scale": 1e-4, "reward_scale": 50.0}
    policy = train(tmp_path, "dqn", "Growing", units, train__env_steps=16_000, replay__capacity=6000)
    observations = unit_envs.Wait(observation_scale=1e-4).shown(X, 0)
    assert policy.q_values(observations).max(axis=1) / 50 == pytest.approx([1, 1, 1, 3, 3, 3], abs=0.3)


@pytest.mark.slow
def test_a_warm_start_keeps_its_policy_from_the_first_evaluation_on(tmp_path):
    def battery(run, **overrides):
        settings = {"env.factory": f"{unit_envs.__file__}:Battery", "actors.processes": 1}
        return hvd_rl.train(hvd_rl.load_config("dqn", settings | overrides), tmp_path / run)

    first = battery("first")["eval_return"]
    shorter = {"train.env_steps": 12_000, "evaluation.every_env_steps": 2000}
    battery("second", **shorter, **{"agent.initial_weights": str(tmp_path / "first")})
    scores = [line["eval/return"] for line in metrics_of(tmp_path / "second") if "eval/return" in line]
    assert first > 24_000
    assert min(scores) > 0.85 * first


@pytest.mark.slow
def test_a_recurrent_policy_learns_to_read_a_tiny_reward(tmp_path):
    train(
        tmp_path, "ppo-memory", "HiddenArm", {"pay": 1e-4}, train__env_steps=102_400, evaluation__episodes=100
    )
    assert metrics_of(tmp_path)[-1]["eval/return"] / 1e-4 > 8.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "kind"),
    [
        *((preset, {}) for preset in ("dqn", "rainbow", "pqn", "ppo", "offline", "offline-cql")),
        *((preset, {"box": True}) for preset in ("sac", "td3", "ppo", "offline-continuous")),
        ("dqn", {"length": 1}),
    ],
    ids=str,
)
def test_a_constant_in_the_rewards_changes_no_action_and_counts_in_the_values(tmp_path, preset, kind):
    units = {"constant": -500.0, "reward_scale": 1e-6, **kind}
    env = unit_envs.Overhead(**units)
    log = {"dataset__path": random_log(env, tmp_path / "log.npz", 200)} if "offline" in preset else {}
    policy = train(tmp_path / "run", preset, "Overhead", units, agent__gamma=0.8, **log)
    observations = env.shown(X, 0)
    if "box" in kind:
        assert policy.act(observations)[:, 0] == pytest.approx(X / 2, abs=0.15)
        return
    assert policy.act(observations).tolist() == [0, 0, 0, 1, 1, 1]
    if preset in ("dqn", "rainbow", "pqn", "offline"):
        horizon = 1 if "length" in kind else 5
        assert policy.q_values(observations).max(axis=1) / 1e-6 == pytest.approx(-499 * horizon, abs=1)


@pytest.mark.slow
def test_a_constant_counts_again_once_episodes_terminate(tmp_path):
    units = {"constant": 50.0, "ends_after": 400}
    policy = train(tmp_path, "dqn", "Overhead", units, train__env_steps=16_000, replay__capacity=4000)
    values = policy.q_values(unit_envs.Overhead(**units).shown(X, 0))
    assert values == pytest.approx(50 + np.eye(2)[1 * (X > 0)], abs=0.5)


@pytest.mark.parametrize("preset", ["dqn", "offline", pytest.param("ppo", marks=pytest.mark.slow)])
def test_a_constant_in_episodes_of_one_length_is_refused(tmp_path, preset):
    units = {"constant": -500.0, "length": 6}
    log = random_log(unit_envs.Overhead(**units), tmp_path / "log.npz", 50) if preset == "offline" else None
    with pytest.raises(hvd_rl.InputError, match=r"after 6 steps.*set agent.reward_constant=-499\.\d,"):
        train(tmp_path / "run", preset, "Overhead", units, dataset__path=log)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["dqn", "ppo", "offline"])
def test_once_that_constant_is_stated_the_task_is_solved(tmp_path, preset):
    units = {"constant": -500.0, "length": 6}
    env = unit_envs.Overhead(**units)
    log = random_log(env, tmp_path / "log.npz", 1000) if preset == "offline" else None
    policy = train(
        tmp_path / "run", preset, "Overhead", units, dataset__path=log, agent__reward_constant=-499.5
    )
    assert policy.act(env.shown(X, 0)).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.slow
def test_a_critic_begins_at_the_level_of_a_task_that_only_time_ends(tmp_path):
    train(tmp_path, "ppo", "Endless", {"pay": -4.0}, agent__gamma=0.9, train__env_steps=2048)
    offset = np.load(tmp_path / "policy.npz")["weight/units/value_offset"]
    assert offset == pytest.approx(-3 / (1 - 0.9), rel=0.05)  # random play earns -2 or -4
