"""A result is reused only for the data and the code that made it."""

import shutil
import sys

import numpy as np
import pytest

import hvd_rl
from hvd_rl.runs.code import read_code
from hvd_rl.runs.config_file import write_config
from hvd_rl.runs.resume.stored import config_of_begun_run
from hvd_rl.training.resuming import finished_summary, settled_config
from hvd_rl.user_code import load_callable
from tests.support.jobs import TINY, run, train

NETWORK = """import keras
from sizes_of_net import ACTIVATION
def torso(o):
    return keras.layers.Dense(8, ACTIVATION)(o)
"""
ENV = "import gymnasium\ndef make():\n    return gymnasium.make('CartPole-v1', max_episode_steps=5)\n"
OBSERVATIONS = np.float32([[0.5, -1, 0.2, 2]])


def write_log(file, episodes):
    rows = [
        f"{episode},{step},{(episode + step) % 2},{step},{int(step == 3)}"
        for episode in range(episodes)
        for step in range(4)
    ]
    file.write_text("\n".join(["episode,level,action,reward,terminated", *rows]))


def test_a_finished_run_is_no_answer_for_other_data_but_is_for_the_same_data_elsewhere(tmp_path):
    log = tmp_path / "log.csv"
    write_log(log, 6)
    settings = "train.updates=1", "agent.hidden_units=[]"
    first = train(tmp_path / "run", *settings, f"dataset.path={log}", preset="offline")
    moved = shutil.copy(log, tmp_path / "moved.csv")
    assert train(tmp_path / "run", *settings, f"dataset.path={moved}", preset="offline") == first
    write_log(log, 7)
    with pytest.raises(hvd_rl.InputError, match=r"dataset\.path: is not the data that"):
        train(tmp_path / "run", *settings, f"dataset.path={log}", preset="offline")
    with pytest.raises(hvd_rl.InputError, match="is not the data"):  # which a sweep asks
        finished_summary(tmp_path / "run", hvd_rl.load_config("offline", [*settings, f"dataset.path={log}"]))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Trains with a network and an env of the user's. Returns their folder, the settings and the Q-values."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("net", "sizes_of_net"):  # of an earlier test's project
        sys.modules.pop(name, None)
    folder = tmp_path / "project"
    folder.mkdir()
    for name, text in {
        "net": NETWORK,
        "sizes_of_net": "ACTIVATION = 'relu'",
        "short_pole": ENV,
        "other": "",
    }.items():
        (folder / f"{name}.py").write_text(text)
    settings = [
        *TINY,
        f"agent.network={folder}/net.py:torso",
        f"env.factory={folder}/short_pole.py:make",
        "actors.processes=1",
    ]
    train(folder / "run", *settings)
    return folder, settings, hvd_rl.load_policy(folder / "run", trust_code=True).q_values(OBSERVATIONS)


@pytest.mark.parametrize(
    ("name", "old", "new"), [("sizes_of_net", "relu", "sigmoid"), ("net", "8, ACTIVATION", "8, 'tanh'")]
)
def test_edited_code_is_noticed_and_the_policy_stays_the_one_that_was_trained(
    project, capsys, name, old, new
):
    folder, settings, q_values = project
    file = folder / f"{name}.py"
    file.write_text(file.read_text().replace(old, new))
    assert np.array_equal(
        hvd_rl.load_policy(folder / "run", trust_code=True).q_values(OBSERVATIONS), q_values
    )
    assert "has changed since" in capsys.readouterr().err
    with pytest.raises(hvd_rl.InputError, match=r"agent\.network: .* was trained with another version"):
        train(folder / "run", *settings)
    longer = hvd_rl.load_config("cartpole", [*settings, "train.env_steps=384"])
    with pytest.raises(hvd_rl.InputError, match=r"another version of .* add --allow-changes"):
        hvd_rl.train(longer, folder / "run")
    assert hvd_rl.train(longer, folder / "run", allow_changes=True)["replay_restored"] == 256
    assert '"key": "agent.network"' in (folder / "run/changes.jsonl").read_text()
    # No update was made, so only today's code can make a difference, also in this process.
    assert not np.allclose(
        hvd_rl.load_policy(folder / "run", trust_code=True).q_values(OBSERVATIONS), q_values
    )


def test_a_run_opens_without_its_project_but_only_with_trust(project, tmp_path):
    folder, _, q_values = project
    moved = shutil.move(folder / "run", tmp_path / "moved")
    shutil.rmtree(folder)
    assert sorted(file.name for file in moved.glob("code/*/*.py")) == [
        "net.py",
        "short_pole.py",
        "sizes_of_net.py",
    ]
    with pytest.raises(hvd_rl.InputError, match="--trust-code"):
        hvd_rl.load_policy(moved)
    assert np.array_equal(hvd_rl.load_policy(moved, trust_code=True).q_values(OBSERVATIONS), q_values)
    job = run("evaluate", moved, "--trust-code")
    assert (job.out.startswith("return 5 ± 0"), job.err) == (True, "")


def test_a_package_is_followed_through_its_imports_and_an_installed_one_is_not(tmp_path, monkeypatch):
    files = {
        "sims/__init__.py": "import gymnasium\ngymnasium.register('A-v0', entry_point='sims.a:A')",
        "sims/a.py": "from . import b\nfrom .deep.c import x\nimport numpy",
        "sims/b.py": "",
        "sims/deep/c.py": "from ..d import *",
        "sims/d.py": "x = 1\n",
        "sims/unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    code = read_code("sims:A-v0")
    assert code.files.keys() == files.keys() - {"sims/unused.py"}
    (tmp_path / "sims/d.py").write_bytes(b"x = 1\r\n")
    assert read_code("sims:A-v0").digest == code.digest
    assert read_code("gymnasium.envs:CartPole-v1") is read_code("json:loads") is None


@pytest.mark.slow
def test_a_warm_started_run_resumes_without_its_source_and_notices_another(tmp_path):
    first = train(tmp_path / "source", *TINY, "env.frame_stack=2")
    settings = *TINY, f"agent.initial_weights={tmp_path / 'source'}", "seed=1"
    train(tmp_path / "run", *settings)
    shutil.rmtree(tmp_path / "source")
    assert (
        train(tmp_path / "run", *settings, "train.env_steps=384")["weights_sha256"] == first["weights_sha256"]
    )
    train(tmp_path / "source", *TINY, "seed=2")
    with pytest.raises(hvd_rl.InputError, match="started from other weights"):
        train(tmp_path / "run", *settings, "train.env_steps=384")


def test_a_run_that_was_given_a_dotted_name_keeps_that_env(tmp_path):
    (tmp_path / "old.yaml").write_text("extends: cartpole\nenv: {kwargs: {config.x: 5}}")
    write_config(tmp_path, hvd_rl.load_config(tmp_path / "old.yaml"))
    (tmp_path / "policy.npz").touch()
    same, other = (
        settled_config(
            hvd_rl.load_config("cartpole", [f"env.kwargs.config.x={x}"]), config_of_begun_run(tmp_path)
        )
        for x in (5, 6)
    )
    assert (same.env.kwargs, other.env.kwargs) == ({"config.x": 5}, {"config": {"x": 6}})


def test_two_projects_in_one_process_each_get_their_own_neighbours(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "plug.py").write_text(
            "from blocks import NAME\ndef name():\n    import blocks\n    return NAME + blocks.NAME"
        )
        (tmp_path / name / "blocks.py").write_text(f"NAME = {name!r}")
    assert [load_callable(f"{tmp_path}/{name}/plug.py:name", "key")() for name in "aba"] == ["aa", "bb", "aa"]


def test_code_is_followed_through_a_link_and_a_positional_entry_point(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sim.py").write_text("import gymnasium\ngymnasium.register('Pay-v0', 'pay:Env')")
    (tmp_path / "lib/pay.py").touch()
    (tmp_path / "link.py").symlink_to("lib/sim.py")
    assert read_code(f"{tmp_path}/link.py:Pay-v0").files.keys() == {"link.py", "sim.py", "pay.py"}


def test_a_warm_start_into_another_network_and_a_best_score_of_another_env_are_noticed(project, capsys):
    folder, settings, _ = project
    (folder / "sizes_of_net.py").write_text("ACTIVATION = 'sigmoid'")
    (folder / "short_pole.py").write_text(ENV.replace("5", "3"))
    train(folder / "warm", *settings, f"agent.initial_weights={folder / 'run'}", "agent.standardize=true")
    output = capsys.readouterr().err
    assert "the code of agent.network is not the one" in output
    assert "agent.standardize: null there, true now" in output
    longer = hvd_rl.load_config("cartpole", [*settings, "train.env_steps=384"])
    assert hvd_rl.train(longer, folder / "run", allow_changes=True)["best_eval_return"] == 3
