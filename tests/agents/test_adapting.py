"""A benchmark's preset keeps its tuning only on its own env, and a warm start does not begin at random."""

import pytest

import hvd_rl


@pytest.mark.parametrize(
    ("preset", "overrides", "fits"),
    [
        ("cartpole", [], False),
        ("cartpole", ["env.id=Acrobot-v1"], True),
        ("cartpole", ["env.factory=gymnasium:make"], True),
        ("cartpole", ["env.id=Acrobot-v1", "agent.fit_units=false"], False),
        ("minatar", ["env.id=MinAtar/Freeway-v1"], False),
        ("atari", ["env.factory=gymnasium:make"], False),
        ("dqn", ["env.id=CartPole-v1"], True),
        ("offline", ["dataset.path=log.csv"], True),
    ],
)
def test_units_are_fitted_except_on_a_presets_own_benchmark(preset, overrides, fits):
    assert hvd_rl.load_config(preset, overrides).agent.fit_units is fits


@pytest.mark.parametrize("override", ["env.id=Acrobot-v1", "agent.gamma=0.999"])
def test_a_presets_range_of_returns_is_dropped_where_the_returns_are_others(override):
    assert not hvd_rl.load_config("cartpole", ["agent.name=c51"]).agent.fits_range
    assert hvd_rl.load_config("cartpole", ["agent.name=c51", override]).agent.fits_range


@pytest.mark.parametrize(
    ("overrides", "epsilon"),
    [([], 0.05), (["exploration.final_epsilon=0.2"], 0.2), (["exploration.initial_epsilon=0.7"], 0.7)],
)
def test_a_warm_start_begins_at_the_final_epsilon_unless_told_otherwise(overrides, epsilon):
    config = hvd_rl.load_config("dqn", ["env.id=CartPole-v1", "agent.initial_weights=earlier", *overrides])
    assert config.exploration.initial_epsilon == epsilon
