"""A run notices changed code, and changed files and variables among its arguments."""

import json
import os
from pathlib import Path

import pytest

import hvd_rl
from hvd_rl.runs.resume.inputs import Inputs
from tests.support.jobs import TINY, run, summary_of, train

BANDIT = '''import pathlib
import gymnasium as gym
import numpy as np

GOOD = 0
API_KEY = "FAKE-first"


class Bandit(gym.Env):
    """One step. Action GOOD pays the price in the file."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, file, trace, level=None):
        self.price = float(pathlib.Path(file).read_text())
        with open(trace, "a") as stream:
            stream.write("started")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.price * (action == GOOD), True, False, {}
'''
SETTINGS = [
    "env.factory=bandit.py:Bandit",
    "env.kwargs={file: price.txt, trace: trace.txt, level: ${env:LEVEL}}",
    "actors.processes=1",
]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "1")
    for name, text in {"bandit.py": BANDIT, "price.txt": "1", "trace.txt": "of another run"}.items():
        Path(name).write_text(text)


def edit(old, new):
    Path("bandit.py").write_text(Path("bandit.py").read_text().replace(old, new))


def test_a_changed_file_variable_or_env_is_refused_but_not_a_comment_a_key_or_the_envs_output(monkeypatch):
    first = train("run", *TINY, *SETTINGS)
    edit("One step.", "A single step.")
    edit('"FAKE-first"', "'FAKE-second'  # rotated")
    Path("trace.txt").write_text("emptied")
    assert train("run", *TINY, *SETTINGS) == first

    Path("price.txt").write_text("7")
    with pytest.raises(hvd_rl.InputError, match=r"env\.kwargs\.file: price\.txt is not the data that"):
        train("run", *TINY, *SETTINGS)
    Path("price.txt").write_text("1")

    monkeypatch.setenv("LEVEL", "2")
    with pytest.raises(hvd_rl.InputError, match="another value of the variable LEVEL"):
        train("run", *TINY, *SETTINGS)
    monkeypatch.setenv("LEVEL", "1")

    edit("GOOD = 0", "GOOD = 1")
    with pytest.raises(hvd_rl.InputError, match=r"env\.factory: .* another version .* --allow-changes"):
        train("run", *TINY, *SETTINGS)


@pytest.mark.slow
def test_after_an_envs_bug_is_fixed_its_old_steps_are_not_trained_on():
    def train_until(steps, **options):
        config = hvd_rl.load_config("dqn", [*SETTINGS, f"train.env_steps={steps}"])
        return hvd_rl.train(config, "run", **options)

    assert train_until(5120)["eval_return"] == 1
    Path("price.txt").write_text("7")
    with pytest.raises(hvd_rl.InputError, match="is not the data that"):
        train_until(10_240, allow_changes=True)
    Path("price.txt").write_text("1")

    edit("GOOD = 0", "GOOD = 1")
    with pytest.raises(hvd_rl.InputError, match="add --allow-changes"):
        train_until(10_240)
    summary = train_until(10_240, allow_changes=True)
    assert (summary["eval_return"], summary["replay_restored"]) == (1, 0)
    change = json.loads(Path("run/changes.jsonl").read_text())
    assert (change["key"], change["new"]) == ("env.factory", summary["code"]["env.factory"])
    assert train_until(10_368)["replay_restored"] == 5120


def digests(**kwargs):
    inputs = Inputs(hvd_rl.load_config("cartpole", {"env.kwargs": kwargs}))
    inputs.read()
    return {name: values for name, values in inputs.here().items() if values}


@pytest.mark.parametrize(
    "kwargs",
    [
        {"maps": ["price.txt", "city/a.json"]},
        {"config": {"map": Path("city/a.json")}},
        {"data_dir": "city"},
        {"maps": "city/*.json"},
        {"map": "${env:PWD}/city/a.json"},
    ],
)
def test_a_file_counts_however_an_argument_names_it(kwargs, monkeypatch):
    monkeypatch.setenv("PWD", str(Path.cwd()))
    file = Path("city/a.json")
    file.parent.mkdir()
    file.write_text("1")
    before = digests(**kwargs)
    os.utime(file, (0, 0))
    assert digests(**kwargs) == before
    file.write_text("2")
    assert digests(**kwargs) != before


def test_outputs_logins_and_words_are_no_inputs(monkeypatch):
    Path("train").mkdir()
    Path("train/a").touch()
    monkeypatch.setenv("BROKER_TOKEN", "FAKE-4f9a1c77")
    kwargs = {"split": "train", "log_dir": "train", "output": "trace.txt", "token_file": "price.txt"}
    assert digests(**kwargs, separator="/", root=".", device="/dev/null", broker="${env:BROKER_TOKEN}") == {}


@pytest.mark.slow
def test_a_fixed_key_is_refused_before_the_dataset_is_opened():
    rows = [f"{row // 4},{row % 3},{row % 2},1,{int(row % 4 == 3)}" for row in range(24)]
    Path("log.csv").write_text("\n".join(["episode,level,action,reward,terminated", *rows]))
    settings = "train.updates=1", "agent.hidden_units=[]", "dataset.path=log.csv"
    train("run", *settings, preset="offline")
    Path("run/summary.json").unlink()  # as after a kill
    Path("log.csv").unlink()
    with pytest.raises(hvd_rl.InputError, match="seed: 0 there, 1 now"):
        train("run", *settings, "seed=1", preset="offline")


@pytest.mark.slow
def test_a_run_that_averaged_its_ranks_weights_resumes_on_replicas():
    command = ["train", "cartpole", "--run", "run", *TINY, "train.warmup_env_steps=128"]
    run(*command, "train.sync_period_updates=4", ranks=2)
    updates = summary_of("run")["updates"]
    run(*command, "train.sync_period_updates=4", "train.env_steps=512", "cluster.replicas=2")
    summary = summary_of("run")
    assert (summary["status"], summary["replicas"]) == ("finished", 2)
    assert summary["updates"] > summary["resumed_from_updates"] == updates > 0
