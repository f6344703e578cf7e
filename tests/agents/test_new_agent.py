"""An agent is one file, which the rest of the package needs no word about."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import hvd_rl
from hvd_rl.agents.registry import built_in_agents
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.runs.array_files import unpack
from hvd_rl.runs.config_file import read_config
from hvd_rl.serving.export import export_saved_model
from hvd_rl.serving.saved_run import open_run
from tests.support.agents import AGENTS, BOX_AGENTS
from tests.support.envs import TWO_ROOMS_Q
from tests.support.jobs import ROOT, metrics_of, run, train, train_each

FILE = Path(__file__).with_name("two_objectives.py")


@pytest.mark.slow
def test_an_agent_with_two_objectives_trains_resumes_on_other_ranks_and_exports(tmp_path):
    settings, folder = [*AGENTS["dqn"][1], f"agent.name={FILE}:ActorAndCritic"], tmp_path / "run"
    (first,) = train_each([("cartpole", [*settings, "train.env_steps=450"], folder)], ranks=2)
    summary = train(folder, *settings)
    assert (first["updates"], len(set(first["weights_sha256"]))) == (150, 1)
    assert (summary["resumed_from_updates"], summary["replay_restored"], summary["updates"]) == (
        150,
        450,
        600,
    )
    state = unpack(max(folder.glob("checkpoints/*/learner.npz")).read_bytes())
    assert (state["optimizer_0/iteration"], state["optimizer_1/iteration"]) == (600, 300)
    lines = [line for line in metrics_of(folder) if "train/actor_loss" in line]
    assert lines[0]["train/critic_acted_probability"] == pytest.approx(0.5, abs=0.1)
    assert lines[-1]["train/actor_loss"] < -1

    export_saved_model(open_run(folder, trust_code=True), tmp_path / "model")
    tf = import_tensorflow()
    served = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"](
        tf.range(2, dtype=tf.int64)
    )
    assert served["action"].numpy().tolist() == [1, 1]
    assert served["q_values"].numpy() == pytest.approx(np.array(TWO_ROOMS_Q), abs=0.1)


def test_reading_a_run_does_not_import_its_agent_without_trust(tmp_path):
    shutil.copy(FILE, agent := tmp_path / "mine.py")
    train(tmp_path / "run", *AGENTS["dqn"][1], f"agent.name={agent}:ActorAndCritic", "train.env_steps=150")
    agent.write_text("raise SystemExit('imported')")
    assert read_config(tmp_path / "run").agent.n_step == 1
    with pytest.raises(hvd_rl.InputError, match=r"agent\.name names code to run"):
        hvd_rl.load_policy(tmp_path / "run")


def test_the_settings_of_every_agent_load_without_tensorflow():
    assert built_in_agents().keys() == AGENTS.keys() | BOX_AGENTS.keys() | {"r2d2"}
    program = "import sys, hvd_rl; hvd_rl.load_config('cartpole-ppo'); print('tensorflow' in sys.modules)"
    assert run("-c", program, program="python").out == "False\n"


def test_a_config_imports_no_agent_but_its_own():
    program = "import sys, hvd_rl; hvd_rl.load_config('cartpole-ppo'); print(*sys.modules)"
    imported = {module.rpartition(".")[2] for module in run("-c", program, program="python").out.split()}
    assert imported & built_in_agents().keys() == {"ppo", "dqn"}  # dqn is what a config begins with


SHIFTED = '''
from hvd_rl.agents.q_learning.dqn import DQN


class Shifted(DQN):
    name = "shifted"

    class Settings(DQN.Settings):
        bonus: float = 0.0
        """Added to every reward."""

    def loss(self, networks, batch, key):
        bonus = self.settings.bonus / networks.online.in_reward_unit(1.0)
        return super().loss(networks, batch._replace(reward=batch.reward + bonus), key)
'''


@pytest.mark.slow
def test_a_new_agent_with_a_setting_of_its_own_is_one_file_and_one_preset(tmp_path):
    for folder in ("hvd_rl", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "hvd_rl/agents/q_learning/shifted.py").write_text(SHIFTED)
    (tmp_path / "configs/shifted.yaml").write_text(
        "# A test\nextends: cartpole\nagent: {name: shifted, bonus: 3}"
    )
    options = {"env": {"PYTHONPATH": f"{tmp_path}:{ROOT}"}, "cwd": tmp_path}
    settings = [*AGENTS["dqn"][1], "agent.name=shifted", "agent.gamma=0"]

    run("train", "shifted", "--run", "run", *settings, **options)
    program = "import hvd_rl; print(hvd_rl.load_policy('run').q_values([0, 1]).min())"
    assert float(run("-c", program, program="python", **options).out) == pytest.approx(3, abs=0.1)  # not 0

    refused = run("train", "shifted", "--run", "run", *settings, "agent.bonus=4", status=2, **options)
    assert "agent.bonus: 3.0 there, 4.0 now" in refused.err
    assert "agent.bonus: should be" in run("train", "shifted", "agent.bonus=x", status=2, **options).err
    reference = run("-m", "hvd_rl.config.reference", program="python", **options).out
    assert "| `agent.bonus` | `0.0` | Added to every reward. | shifted |" in reference


def test_a_file_that_lacks_the_agent_of_its_name_is_named():
    with pytest.raises(
        hvd_rl.InputError, match=r'agents\.continuous\.actor has no Agent with name = "actor"'
    ):
        hvd_rl.load_config("cartpole", ["agent.name=actor"])


def test_only_the_agents_tell_agents_apart():
    asking = re.compile(
        r"(agent|settings)\.name (==|!=|in|not in) |agents\.(q_learning|offline|on_policy|continuous)"
    )
    files = [file for file in (ROOT / "hvd_rl").rglob("*.py") if "agents" not in file.relative_to(ROOT).parts]
    assert [file.name for file in files if asking.search(file.read_text())] == ["migrations.py"]


@pytest.mark.parametrize(
    ("old", "new", "more", "message"),
    [
        ('optimizer, name="critic"', "optimizer, period=2", [], "its period has to be 1"),
        ('{"log_prob": Column', '{"log_porb": Column', [], "act does not return its column log_porb"),
        ('{"log_prob": Column', '{"weight": Column', [], "column weight has the name of one of ours"),
        ("", "", ["dataset.path=log.csv"], "which no dataset has"),
        ("Loss(tf.square(error)", "Loss(tf.square(error)[:, None]", [], "losses per sample"),
        ("ActorAndCritic(Agent)", "ActorAndCritic", [], "is no subclass"),
    ],
)
def test_an_agent_that_would_learn_something_else_than_it_says_is_refused(tmp_path, old, new, more, message):
    (agent := tmp_path / "flawed.py").write_text(FILE.read_text().replace(old, new))
    with pytest.raises(hvd_rl.InputError, match=message):
        train(
            tmp_path / "run",
            *AGENTS["dqn"][1],
            f"agent.name={agent}:ActorAndCritic",
            "train.eager=true",
            *more,
        )
