"""Jobs that could only end in a policy that means nothing are refused, and the advice works."""

import numpy as np
import pandas as pd
import pytest

import hvd_rl
from hvd_rl.errors import InputError
from tests.support.jobs import TINY
from tests.support.marks import slow

SMALL = [
    "train.updates=300",
    "train.batch_size=64",
    "agent.hidden_units=[16]",
    "optimizer.learning_rate=0.01",
]


@pytest.fixture
def demonstrations(tmp_path):
    """A log without rewards, whose action is half the observation."""
    observations = np.random.default_rng(0).uniform(-1, 1, (600, 1)).astype(np.float32)
    terminals = np.random.default_rng(1).random(600) < 0.05
    file = tmp_path / "demonstrations.npz"
    np.savez(
        file, observations=observations, actions=observations / 2, rewards=np.zeros(600), terminals=terminals
    )
    return f"dataset.path={file}"


def test_an_agent_that_needs_rewards_is_refused_a_log_without_any(tmp_path, demonstrations):
    with pytest.raises(InputError, match=r"every reward is 0.* agent\.name=bc"):
        hvd_rl.train(hvd_rl.load_config("offline-td3-bc", [demonstrations, *SMALL]), tmp_path / "run")


def test_iql_copies_a_log_without_rewards_and_is_not_said_to_diverge(tmp_path, demonstrations, capsys):
    hvd_rl.train(hvd_rl.load_config("offline-continuous", [demonstrations, *SMALL]), tmp_path / "run")
    assert "diverging" not in capsys.readouterr().err
    actions = hvd_rl.load_policy(tmp_path / "run").act(np.float32([[-0.6], [0.4]]))
    assert actions[:, 0] == pytest.approx([-0.3, 0.2], abs=0.05)


def test_a_recurrent_brq_has_to_be_told_how_far_to_stray(tmp_path, demonstrations):
    with pytest.raises(InputError, match=r"Set agent\.behaviour_weight"):
        hvd_rl.train(hvd_rl.load_config("offline", [demonstrations, "agent.memory=gru"]), tmp_path / "run")


def test_a_warm_start_is_refused_weights_that_fit_only_by_their_shapes(tmp_path):
    settings = [*TINY, "agent.atoms=5"]
    hvd_rl.train(hvd_rl.load_config("cartpole", [*settings, "agent.name=qr_dqn"]), tmp_path / "first")
    second = [*settings, "agent.name=c51", f"agent.initial_weights={tmp_path / 'first'}"]
    with pytest.raises(InputError, match=r"was trained with agent\.head=quantile"):
        hvd_rl.train(hvd_rl.load_config("cartpole", second), tmp_path / "second")


def wear_log(overhead):
    """Wear costs 0.04 * level², and a service 0.6. It is best from level 2 on, and nearly as good from 3."""
    generator = np.random.default_rng(0)
    level = np.zeros(150, int)
    days = []
    for day in range(80):
        service = generator.random(150) < 0.25
        cost = overhead + np.where(service, 0.6, 0.04 * level**2) + generator.normal(0, 0.02, 150)
        days.append(
            {"episode": range(150), "step": day, "wear": level, "action": 1 * service, "reward": -cost}
        )
        level = np.where(service, 0, np.minimum(level + (generator.random(150) < 0.6), 5))
    return pd.concat(map(pd.DataFrame, days), ignore_index=True)


@pytest.mark.parametrize("overhead", [slow(0), 250, slow(1000)])
def test_a_fixed_overhead_does_not_change_the_default_policy(tmp_path, overhead):
    settings = {"dataset.path": wear_log(overhead), "train.pick_policy": False}
    hvd_rl.train(hvd_rl.load_config("offline", settings), tmp_path / "run")
    services = hvd_rl.load_policy(tmp_path / "run").act({"wear": [0, 1, 3, 4, 5]})
    assert list(services) == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("preset", "overhead", "fit_units"), [("offline-cql", 250, False), slow("offline", 25_000, True)]
)
def test_an_overhead_that_would_drown_the_rewards_is_refused(tmp_path, preset, overhead, fit_units):
    settings = {"dataset.path": wear_log(overhead + 0.5), "agent.fit_units": fit_units}
    with pytest.raises(InputError, match=rf"of -{overhead + 1}, and no episode terminates"):
        hvd_rl.train(hvd_rl.load_config(preset, settings), tmp_path / "run")
