"""Runs that releases wrote, with what each answered for them and what it made of them when it resumed them.

`write_released_runs.py` wrote those of cedd7f0.
"""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import hvd_rl
from hvd_rl.runs.array_files import unpack
from hvd_rl.serving.saved_run import open_run
from tests.experiments.made_up import command
from tests.runs.write_released_runs import RANKS, RUNS, WARM_STARTS, answers
from tests.support.jobs import ROOT, run, summary_of, train
from tests.support.presets import retune

# Their answers are Discrete actions, which a few updates do not change. So their weights are compared too.
ANSWER_WITH_CHOICES = ("ppo", "impala", "bc")
# What the changelog says to set for the defaults of that release.
AS_IN_CEDD7F0 = ["agent.fit_units=false", "agent.cut_returns=false", "dataset.strict=false"]
_UNPICKED = ["train.pick_policy=false", "dataset.validation_fraction=0.05", "dataset.verdict_fraction=0"]
# What gives a new run the values that these presets had then.
PRESETS_IN_CEDD7F0 = {
    "offline": [
        *(
            "agent.hidden_units=[128,64]",
            "agent.feature_bins=0",
            "agent.rewards_by_ending=false",
            "agent.td_weight=1",
            "agent.cutoff_rise=5",
        ),
        *("optimizer.learning_rate=2e-3", "optimizer.kwargs.weight_decay=0.1", "dataset.verdict_fraction=0"),
    ],
    "offline-cql": _UNPICKED,
    "offline-continuous": [*_UNPICKED, "agent.advantage_weight=3"],
    "offline-td3-bc": [*_UNPICKED, "agent.q_weight=2.5"],
}


def slow_but(names, *quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Enters a folder with the runs of cedd7f0, and returns what is expected of them."""
    with tarfile.open(ROOT / "tests/data/runs_cedd7f0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for config in tmp_path.rglob("*.yaml"):
        config.write_text(
            config.read_text().replace("/tmp/project/", f"{tmp_path}/")
        )  # where they were written
    return json.loads((tmp_path / "expected.json").read_text())


def train_as_it_was(name, folder, expected, *more):
    overrides = [*expected["overrides"], *more]
    if name not in RANKS:
        return train(folder, *overrides, preset=expected["preset"])
    run("train", expected["preset"], "--run", folder, *overrides, ranks=RANKS[name])
    return summary_of(folder)


def assert_answers(folder, expected, key):
    """They follow some updates, in which processors round differently."""
    np.testing.assert_allclose(answers(folder, expected["observations"]), expected[key], rtol=1e-3, atol=1e-4)


def named_weights_of(folder):
    return open_run(Path(folder)).network().state_dict()


def test_every_run_of_cedd7f0_answers_as_it_did(released):
    for name, expected in released["runs"].items():
        folder = "mirrored" if name == "mirror" else name
        np.testing.assert_allclose(answers(folder, expected["observations"]), expected["answers"], atol=1e-6)


@pytest.mark.parametrize("name", slow_but(RUNS, "dqn", "ppo-box", "iql"))
def test_a_run_of_cedd7f0_goes_on_as_that_release_went_on(name, released, tmp_path):
    expected = released["runs"][name]
    summary = train_as_it_was(name, name, expected, expected["longer"])
    assert summary.items() >= expected["summary_after_resuming"].items()
    assert_answers(name, expected, "answers_after_resuming")
    if name not in ANSWER_WITH_CHOICES:
        assert not np.allclose(expected["answers"], expected["answers_after_resuming"], rtol=1e-3, atol=1e-4)
    state = unpack(max(tmp_path.glob(f"{name}/checkpoints/*/learner.npz")).read_bytes())
    assert "optimizer_0/iteration" in state


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_seed_gives_the_policy_that_it_gave_in_cedd7f0(name, released):
    expected = released["runs"][name]
    expected = expected | {
        "overrides": [*PRESETS_IN_CEDD7F0.get(expected["preset"], []), *expected["overrides"]]
    }
    train_as_it_was(name, "again", expected, "checkpoint.mirror=null", *AS_IN_CEDD7F0)
    assert_answers("again", expected, "answers")
    if name in ANSWER_WITH_CHOICES:
        again, stored = (named_weights_of(folder) for folder in ("again", name))
        for weight in stored:
            np.testing.assert_allclose(again[weight], stored[weight], atol=1e-4)


@pytest.mark.parametrize("name", slow_but(WARM_STARTS, "td3 to sac", "brq to dqn"))
def test_a_new_run_starts_from_a_policy_of_cedd7f0_as_it_did_there(name, released):
    expected = released["warm_starts"][name]
    explores = ["exploration.initial_epsilon=1"] if name == "own-layers again" else []
    train(
        "warm",
        *PRESETS_IN_CEDD7F0.get(expected["preset"], []),
        *expected["overrides"],
        *explores,
        preset=expected["preset"],
    )
    assert_answers("warm", expected, "answers")


@pytest.mark.slow
def test_the_commands_that_finished_runs_of_cedd7f0_find_them_finished(released, tmp_path, capsys):
    stored = {file: file.read_bytes() for file in tmp_path.rglob("*.npz")}
    for name, expected in released["runs"].items():
        if name not in ("mirror", *RANKS):
            summary = train(name, *expected["overrides"], preset=expected["preset"])
            assert summary["weights_sha256"] == [expected["weights_sha256"]]
    assert train("changed", *released["changed"])["env_steps"] == 256
    assert "agent.fit_units=false" in capsys.readouterr().err
    assert "2 finished" in run(*released["sweep"]).err
    assert all(file.read_bytes() == data for file, data in stored.items())


def test_a_table_run_of_cedd7f0_predicts_as_it_did_and_keeps_its_verdict(released, tmp_path):
    command("predict", "table", "log.csv", "again.csv")
    actions = [
        np.genfromtxt(name, str, delimiter=",", skip_header=1)[:, -3]
        for name in ("predicted.csv", "again.csv")
    ]
    assert set(actions[0]) == {"call", "wait"} and (actions[0] == actions[1]).all()
    command("report", "table", "changed", "sweep", "--out", "report.html")
    page = (tmp_path / "report.html").read_text()
    assert released["verdict"]["verdict"] in page and "log.csv" in page


def test_a_dataset_that_cedd7f0_recorded_opens(released):
    assert len(list(hvd_rl.open_dataset("recorded").transitions())) == 50


def test_an_agent_that_cedd7f0_pickled_still_finds_our_classes(released):
    expected = released["pickled"]
    if list(sys.version_info[:2]) != expected["python"]:
        pytest.skip("a pickled class runs only under the Python that it was defined in")
    assert_answers("pickled", expected, "answers")


@pytest.mark.parametrize("name", slow_but(["prioritized", "box", "table", "plugins"], "prioritized", "table"))
def test_a_run_of_311be2c_answers_as_it_did_and_resumes_with_its_replay(name, tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/data/runs_0.1.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected, config = (
        json.loads((tmp_path / "expected.json").read_text())[name],
        tmp_path / name / "config.yaml",
    )
    config.write_text(config.read_text().replace("/tmp/project", str(tmp_path)))  # where they were written

    retuned = {"agent.gamma": 0.5, "optimizer.max_gradient_norm": 1e-3, "agent.normalize_rewards": True}
    retune(monkeypatch, tmp_path, expected["preset"], retuned)

    def answer():
        policy, observations = (
            hvd_rl.load_policy(name, trust_code=True),
            np.float32([expected["observation"]]),
        )
        return (policy.q_values if policy.has_q_values else policy.act)(observations)[0]

    assert answer() == pytest.approx(expected["answer"], abs=1e-6)
    summary = train(name, *expected["overrides"], expected["longer"], preset=expected["preset"])
    assert summary.items() >= expected["summary_after_resuming"].items()
    assert answer() == pytest.approx(expected["answer_after_resuming"], abs=1e-5)
    assert answer() != pytest.approx(expected["answer"], abs=1e-4)
