"""The examples of plug-ins as whole runs."""

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.runs.array_files import unpack
from hvd_rl.serving.export import export_saved_model
from hvd_rl.serving.saved_run import open_run
from tests.programs.own_batch import AUXILIARY, own
from tests.support.agents import AGENTS
from tests.support.envs import TWO_ROOMS_Q
from tests.support.jobs import ROOT, metrics_of, train, train_each

pytestmark = pytest.mark.slow
DQN = AGENTS["dqn"][1]


def exported_q(run):
    export_saved_model(open_run(run, trust_code=True), run / "model")
    tf = import_tensorflow()
    served = tf.saved_model.load(str(run / "model")).signatures["serving_default"]
    q = served(tf.range(2, dtype=tf.int64))["q_values"].numpy()
    assert q == pytest.approx(hvd_rl.load_policy(run, trust_code=True).q_values(np.arange(2)), abs=1e-5)
    return q


def test_the_auxiliary_example_resumes_on_other_ranks_learns_and_exports(tmp_path):
    settings = [*DQN, *AUXILIARY, "agent.loss_kwargs.weight=0.1"]
    train_each([("cartpole", [*settings, "train.env_steps=450"], tmp_path)], ranks=2)
    before = unpack(max(tmp_path.glob("checkpoints/*/learner.npz")).read_bytes())
    summary = train(tmp_path, *settings, "train.env_steps=1500")
    after = unpack(max(tmp_path.glob("checkpoints/*/learner.npz")).read_bytes())
    assert (summary["resumed_from_updates"], summary["updates"]) == (150, 1200)
    assert not np.allclose(before["loss/dense_0/kernel"], after["loss/dense_0/kernel"])
    last = [line for line in metrics_of(tmp_path) if "train/end_loss" in line][-1]
    assert last["train/end_loss"] == pytest.approx(2 / 3 * np.log(2), abs=0.05)  # a coin decides in room 0
    assert last["train/reward_loss"] < 0.02
    assert exported_q(tmp_path) == pytest.approx(TWO_ROOMS_Q, abs=0.2)


def test_the_example_agent_learns_its_soft_values_and_exports(tmp_path):
    train(
        tmp_path,
        *DQN,
        f"agent.name={ROOT}/scripts/examples/own_agent.py:Mellowmax",
        "agent.kwargs.sharpness=1",
    )
    mellow = np.log((np.exp(0) + np.exp(2)) / 2)
    assert exported_q(tmp_path) == pytest.approx(np.array([[0.5, 0.5 * mellow], [0, 2]]), abs=0.05)


def test_ppo_with_a_torso_that_only_flattens_is_ppo_with_the_mlp(tmp_path):
    settings = ["train.env_steps=2048", "evaluation.episodes=0"]
    torsos = {"mlp": [], "flattening": own("network", "identity")}
    for name, torso in torsos.items():
        train(tmp_path / name, *settings, *torso, preset="cartpole-ppo")
    usual, flat = (
        [line for line in metrics_of(tmp_path / name) if "train/kl" in line][-1] for name in torsos
    )
    for name in ("return", "policy_loss", "clip_fraction", "explained_variance"):
        assert flat[f"train/{name}"] == pytest.approx(usual[f"train/{name}"], rel=0.02, abs=1e-3)
    assert not usual.keys() & {"train/epsilon", "train/target_copies"}
