"""A plug-in's `after_update` runs once for each of the job's updates, however the job is laid out."""

from pathlib import Path

import numpy as np
import pytest

import hvd_rl
from hvd_rl.runs.array_files import unpack
from hvd_rl.runs.policy_file import read_policy
from tests.support.jobs import factory, metrics_of, run, train

AGENT = f"agent.name={Path(__file__).with_name('counting_agent.py')}:Counting"
TWELVE_UPDATES = [
    *(AGENT, *factory("TwoRooms"), "agent.hidden_units=[4,4]", "evaluation.episodes=0", "actors.envs=2"),
    *(
        "train.env_steps=44",
        "train.warmup_env_steps=32",
        "train.updates_per_env_step=1",
        "train.round_env_steps=4",
    ),
]


def ledger_of(folder):
    return read_policy(folder / "policy.npz").weights["heads/ledger/dense_0/bias"].tolist()


def test_it_hears_each_count_once_across_a_resume_and_the_target_network_is_the_policy(tmp_path):
    train(tmp_path, *TWELVE_UPDATES, "train.eager=true", "train.env_steps=36")
    train(tmp_path, *TWELVE_UPDATES, "train.eager=true")
    assert ledger_of(tmp_path)[:2] == [sum(range(1, 13)), 12]
    assert [line["train/updates"] for line in metrics_of(tmp_path) if "train/loss" in line][-1] == np.mean(
        range(4, 12)
    )
    state = unpack(max(tmp_path.glob("checkpoints/*/learner.npz")).read_bytes())
    assert not state["optimizer_0/heads/mine/dense_0/kernel/velocity"].any()
    assert state["optimizer_0/torso/dense_0/kernel/velocity"].any()
    assert hvd_rl.load_policy(tmp_path, trust_code=True).q_values(np.arange(2)).shape == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "setting"),
    [(2, "seed=0"), (2, "train.sync_period_updates=4"), (2, "cluster.learners=1"), (1, "cluster.replicas=2")],
)
def test_every_layout_gives_it_the_same_counts_and_draws(ranks, setting, tmp_path):
    train(tmp_path / "alone", *TWELVE_UPDATES, "train.eager=true")
    run("train", "cartpole", *TWELVE_UPDATES, setting, "--run", tmp_path / "job", ranks=ranks)
    assert ledger_of(tmp_path / "job") == ledger_of(tmp_path / "alone")
