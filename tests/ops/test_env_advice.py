"""The settings that `check-env` suggests, for made-up measurements."""

import pytest

from hvd_rl import load_config
from hvd_rl.ops.env_advice import suggest_settings


def suggest(*overrides, preset="cartpole", mean, std=0.0, reset=0.0, free_mb=1e6, **measured):
    report = {
        "step_seconds": {"mean": mean, "std": std, "max": mean + std},
        "reset_seconds": {"mean": reset, "std": 0.0, "max": reset},
        "steps": 1000,
        "episodes": 10,
        "cores": 16,
        "cpu_share": 1.0,
        "child_processes": 0,
        "actor_memory_mb": 50,
    }
    return suggest_settings(report | measured, load_config(preset, overrides), free_mb)


@pytest.mark.parametrize(
    ("measured", "processes"),
    [
        ({"mean": 1e-5}, 8),  # half of the cores
        ({"mean": 0.1}, 16),  # one for each core
        ({"mean": 0.1, "cpu_share": 0.01}, 64),
        ({"mean": 0.1, "cpu_share": 0.01, "child_processes": 1}, 16),
        ({"mean": 0.1, "actor_memory_mb": 1000, "free_mb": 20_000}, 4),
        ({"mean": 0.1, "cores": 1}, 1),
    ],
)
def test_actors_follow_what_a_step_needs_and_the_host_has(measured, processes):
    assert suggest(**measured)["actors.processes"] == processes


def test_uneven_steps_and_slow_resets_lengthen_the_round():
    assert suggest(mean=0.1)["train.round_env_steps"] == 256
    # 2 ln(16) * (0.05 / 0.1 / 10%)^2 is 138.6 steps for each of 16 envs.
    assert suggest(mean=0.1, std=0.05)["train.round_env_steps"] == 139 * 16
    assert suggest(mean=0.1, reset=1.0)["train.round_env_steps"] > 256


def test_a_reset_near_the_timeout_raises_it():
    assert "actors.timeout_seconds" not in suggest(mean=0.1, reset=10)
    assert suggest(mean=0.1, reset=100)["actors.timeout_seconds"] == 500


@pytest.mark.parametrize("preset", ["cartpole", "cartpole-ppo", "cartpole-pqn", "cartpole-impala"])
def test_the_suggested_settings_are_accepted(preset):
    overrides = ["actors.envs=6", "train.batch_size=48", "train.round_env_steps=96"]
    suggested = suggest(*overrides, preset=preset, mean=0.1, std=0.033, cpu_share=0.01)
    config = load_config(preset, [*overrides, *(f"{key}={value}" for key, value in suggested.items())])
    assert config.actors.envs == 64 and config.train.round_env_steps % 64 == 0
