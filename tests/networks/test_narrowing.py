"""Input statistics narrow to the states that the policy keeps to, and no Q-value changes by that."""

import json

import numpy as np
import pytest

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.networks.statistics import ObservationStatistics
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.support.networks import agent_settings, network_of

ROWS = 2000
FAR = 1e9  # at which float32 could not tell the stocks apart
FIELDS = (
    Field(("day",), (), "int64", counts=(7,), starts=(0,)),
    Field(("price",), (2,), "float32"),
    Field(("stock",), (2,), "float64"),
)
TASK = TaskSpec(ObservationSpec(FIELDS), ActionSpec(3))


def rows(mean, deviation, episode_steps=50, seed=0):
    """The first stock has these moments. All else is always spread alike."""
    random = np.random.default_rng(seed)
    return {
        "observation/day": random.integers(7, size=ROWS),
        "observation/price": random.normal(size=(ROWS, 2)).astype(np.float32),
        "observation/stock": FAR + random.normal([mean, 5], [deviation, 3], size=(ROWS, 2)),
        "depth": np.arange(1, ROWS + 1) % episode_steps,
    }


def warmed_up(frames=1, layer_norm=True):
    network = network_of(agent_settings(hidden_units=[16, 16], layer_norm=layer_norm), TASK, frames)
    statistics = ObservationStatistics(network, Ranks(), env_count=8)
    statistics.observe(rows(100, 80))
    statistics.apply(network)
    return network, statistics


def stock_deviations(network):
    return 1 / network.standardizers[1].scale.numpy().ravel()[[0, -1]]


def q_values(network, of_rows):
    frames = [of_rows[field.name].reshape(-1, network.frame_stack, *field.shape) for field in FIELDS]
    return network(TASK.observation.join_frames(frames)).q.numpy()


@pytest.mark.parametrize("frames", [1, 2])
def test_the_scale_follows_a_stock_down_and_up_again_and_every_q_value_stays(frames):
    network, statistics = warmed_up(frames)
    before = q_values(network, rows(100, 160))
    for deviation in (10, 70):
        for seed in range(8):
            statistics.follow(rows(20, deviation, seed=seed), network)
        assert deviation / 2 < stock_deviations(network)[0] < deviation * 2
        assert stock_deviations(network)[1] == pytest.approx(3, rel=0.1)
        assert q_values(network, rows(100, 160)) == pytest.approx(before, abs=1e-5)


def test_a_stock_that_stops_varying_is_magnified_only_so_far():
    network, statistics = warmed_up()
    for _ in range(30):
        statistics.follow(rows(20, 0), network)
    assert 80 / 17 < stock_deviations(network)[0] < 80 / 7


@pytest.mark.parametrize(("layer_norm", "episode_steps"), [(False, 50), (True, 1500)])
def test_nothing_narrows_without_layer_norm_or_within_one_episode(layer_norm, episode_steps):
    network, statistics = warmed_up(layer_norm=layer_norm)
    for _ in range(8):
        statistics.follow(rows(20, 5, episode_steps), network)
    assert stock_deviations(network)[0] == pytest.approx(80, rel=0.1)


def test_a_narrowed_stock_that_outgrows_the_warm_up_is_not_clipped():
    network, statistics = warmed_up()
    for _ in range(8):
        statistics.follow(rows(20, 5), network)
    far = rows(50_000, 10_000)
    statistics.follow(far, network)
    layer = network.standardizers[1]
    assert np.abs(layer(far["observation/stock"]).numpy()).max() < layer.limit.numpy()


def test_it_goes_on_from_a_checkpoint_to_the_same_weights():
    network, statistics = warmed_up()
    for seed in range(3):
        statistics.follow(rows(20, 5, episode_steps=200, seed=seed), network)
    resumed_network = network.twin()
    resumed = ObservationStatistics(resumed_network, Ranks(), env_count=8)
    resumed.load_state_dict(json.loads(json.dumps(statistics.state_dict())))
    for seed in range(3, 12):
        statistics.follow(rows(20, 5, episode_steps=200, seed=seed), network)
        resumed.follow(rows(20, 5, episode_steps=200, seed=seed), resumed_network)
    assert stock_deviations(network)[0] < 20
    np.testing.assert_equal(resumed_network.state_dict(), network.state_dict())
