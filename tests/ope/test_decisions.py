"""From a log to a policy and its verdict, on problems whose answers are known."""

import html
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cli.evaluate import command
from hvd_rl.runs.policy_file import policy_path, read_policy
from hvd_rl.runs.seen_episodes import SeenEpisodes
from tests.support.box_envs import HIGH, LOW, TwoKnobs
from tests.support.jobs import ROOT, run, train, train_each
from tests.support.logs import write_log

sys.path.append(str(ROOT / "scripts"))
import pump_log

OPEN_BANDIT = os.environ.get("HVD_RL_OPEN_BANDIT")  # obd/bts/men/men.csv of github.com/st-tech/zr-obp
SMALL = ["agent.hidden_units=[16,16]", "train.batch_size=128", "optimizer.decay_updates=2000"]
GRADES = {"grade": np.array(["good", "poor"])}


def write_loans(file, seed, unit=1.0):
    """A loan earns 10, or loses 500 in 0.4% of good cases and 6% of poor ones: 7.96 and -20.6 in the mean."""
    generator = np.random.default_rng(seed)
    count = 8000
    poor = generator.random(count) < 0.5
    lends = generator.random(count) < 0.6
    lost = generator.random(count) < np.where(poor, 0.06, 0.004)
    columns = {
        "grade": GRADES["grade"][poor.astype(int)],
        "action": np.where(lends, "lend", "refuse"),
        "reward": unit * lends * np.where(lost, -500, 10),
        "propensity": np.where(lends, 0.6, 0.4),
    }
    pump_log.write_table(file, columns)
    return columns["reward"].mean()


def train_on_loans(folder, log, *more, **options):
    settings = f"dataset.path={log}", "dataset.one_step=true", *SMALL, "train.updates=2000", *more
    return train(folder, *settings, preset="offline", **options)


def evaluated(capsys, folder, log, *words, **options):
    """Returns what `hvd-rl evaluate --dataset LOG --json` prints."""
    capsys.readouterr()
    command(folder, [*map(str, words)], dataset=str(log), as_json=True, **options)
    return json.loads(capsys.readouterr().out)


class Loans(NamedTuple):
    folder: Path  # which has `log.csv`
    run: Path  # trained on that
    summary: dict


@pytest.fixture(scope="module")
def loans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loans")
    write_loans(folder / "log.csv", 0)
    run_folder = folder / "<b>run"  # a report has to escape this name
    return Loans(folder, run_folder, train_on_loans(run_folder, folder / "log.csv"))


def test_rare_large_losses_count_and_the_pick_is_the_runs_policy(loans):
    summary = loans.summary
    policy = hvd_rl.load_policy(loans.run)
    assert policy.act(GRADES).tolist() == ["lend", "refuse"]
    assert policy.q_values(GRADES) == pytest.approx(np.array([[7.96, 0], [-20.6, 0]]), abs=5)
    assert summary["picked"]["episodes"] == pytest.approx(1200, abs=3)
    assert summary["picked"]["behaviour_weight"] < 1, "the behaviour policy mostly lends"
    for best in (False, True):
        assert read_policy(policy_path(loans.run, best=best)).picked == summary["picked"]


def test_a_good_policy_is_better_a_blind_one_is_not_and_the_report_shows_both(loans, capsys):
    from hvd_rl.experiments.report.page import Report

    folder = loans.folder
    logged = write_loans(folder / "later.csv", 1)
    good = evaluated(capsys, loans.run, folder / "later.csv", updates=250)
    assert (good["verdict"], good["estimator"]) == ("better", "doubly_robust")
    assert good["logged_return"] == pytest.approx(logged)
    assert good["lift"] == pytest.approx(good["estimated_return"] - logged)
    true_lift = 7.96 / 2 - 0.6 * (7.96 - 20.6) / 2
    for estimate in good["estimates"].values():
        assert estimate["lift_low"] < true_lift < estimate["lift_high"] < 13
    assert good["effective_sample_size"] == pytest.approx(8000 / (0.5 / 0.6 + 0.5 / 0.4), rel=0.05)
    blind = evaluated(capsys, loans.run, folder / "later.csv", "evaluation.epsilon=1", updates=250)
    assert blind["lift_low"] < 0.1 * (20.6 - 7.96) / 2 < blind["lift_high"] < good["lift_low"]
    (loans.run / "estimates/torn.json").write_text("{")
    report = Report([loans.run], None, ["svg"])
    page = report.page().decode()
    for words in ("<b>run, epsilon 1", good["reason"], "torn.json"):
        assert words in html.unescape(page)
    assert "<b>" not in page
    assert any(b"&lt;b&gt;run: better" in drawn.files["svg"] for drawn in report.drawn)


def test_weights_that_rest_on_a_few_episodes_give_no_estimate(loans, capsys):
    folder = loans.folder
    write_loans(folder / "few.csv", 2)
    (folder / "few.csv").write_text("".join((folder / "few.csv").read_text().splitlines(True)[:121]))
    result = evaluated(capsys, loans.run, folder / "few.csv", updates=250)
    assert result["effective_sample_size"] < 100
    assert list(result["estimates"]) == ["fitted_q"]


def test_runs_of_different_discounts_are_not_ranked(loans, tmp_path, capsys):
    folder = loans.folder
    config = shutil.copytree(loans.run, tmp_path / "gamma=0.5") / "config.yaml"
    config.write_text(config.read_text().replace("gamma: 0.99", "gamma: 0.5"))
    with pytest.raises(hvd_rl.InputError, match="do not compare"):
        evaluated(capsys, loans.run, folder / "log.csv", config.parent)


@pytest.mark.parametrize("more", [[], ["agent.name=dqn"], ["agent.name=dqn", "agent.scale_rewards=false"]])
def test_q_values_carry_over_to_another_agent(loans, more):
    from hvd_rl.agents.registry import make_agent

    saved = read_policy(policy_path(loans.run))
    agent = make_agent(hvd_rl.load_config("offline", [*SMALL, "agent.behaviour_weight=1", *more]).agent)
    network = agent.network(saved.task, 1)
    agent.warm_start(network, saved.weights, "the run")
    shift, slope = saved.picked["calibration"]
    expected = (hvd_rl.load_policy(loans.run).q_values(GRADES) - shift) / slope
    assert network.in_reward_unit(network(np.eye(2, dtype="f")).q).numpy() == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-3, 100])
def test_the_policy_does_not_depend_on_the_rewards_unit(loans, unit, tmp_path):
    write_loans(tmp_path / "log.csv", 0, unit)
    summary = train_on_loans(tmp_path / "run", tmp_path / "log.csv")
    q_values = hvd_rl.load_policy(tmp_path / "run").q_values(GRADES)
    assert q_values / unit == pytest.approx(hvd_rl.load_policy(loans.run).q_values(GRADES), abs=0.2)
    assert summary["picked"]["behaviour_weight"] == loans.summary["picked"]["behaviour_weight"]


@pytest.mark.slow
def test_two_ranks_pick_on_the_same_episodes_and_a_resumed_run_picks_the_same(loans, tmp_path):
    settings = [f"dataset.path={loans.folder / 'log.csv'}", "dataset.one_step=true", *SMALL]
    settings += ["evaluation.every_updates=2000"]
    lengths = [(2200, "whole"), (2100, "parts"), (2200, "parts")]
    runs = [
        ["offline", [*settings, f"train.updates={updates}"], tmp_path / name] for updates, name in lengths
    ]
    whole, _, parts = train_each(runs, 2, seconds=1200)
    assert whole["weights_sha256"] == parts["weights_sha256"]
    for name in ("episodes", "behaviour_weight"):
        assert whole["picked"][name] == parts["picked"][name] == loans.summary["picked"][name]


@pytest.mark.slow
def test_a_resumed_run_keeps_an_earlier_policy_that_is_clearly_better(loans, tmp_path):
    loss = "def loss(networks, batch, key):\n    q = networks.online(batch.observation).q\n    return {}\n"
    sound = "(tf.gather(q, batch.action, batch_dims=1) - batch.reward) ** 2"
    settings = f"agent.loss={tmp_path}/loss.py:loss", "optimizer.final_learning_rate=0.002"
    for updates, body in [(2000, sound), (2500, "1e3 * (q[:, 1] - q[:, 0])")]:  # the latter always lends
        (tmp_path / "loss.py").write_text("import tensorflow as tf\n" + loss.format(body))
        summary = train_on_loans(
            tmp_path / "run",
            loans.folder / "log.csv",
            *settings,
            f"train.updates={updates}",
            allow_changes=True,
        )
    assert summary["validation"]["action_agreement"] == pytest.approx(0.6, abs=0.04)
    assert (summary["updates"], summary["picked"]["updates"]) == (2500, 2000)
    assert hvd_rl.load_policy(tmp_path / "run").act(GRADES).tolist() == ["lend", "refuse"]


@pytest.mark.slow
def test_the_tutorial_closes_most_of_the_gap_and_is_judged_better(tmp_path):
    for seed, name in enumerate(["log.csv", "later.csv"]):
        run(ROOT / "scripts/pump_log.py", tmp_path / name, seed, program="python")
    job = run(
        "train",
        "offline",
        "dataset.path=log.csv",
        *pump_log.COLUMNS,
        "--run",
        "run",
        cwd=tmp_path,
        seconds=900,
    )
    assert "picked the policy of update" in job.err + job.out
    assert "diverging" not in job.err
    policy = hvd_rl.load_policy(tmp_path / "run")
    behaviour_value = pump_log.value(pump_log.logger())
    true_lift = pump_log.value(pump_log.choices(policy)) - behaviour_value
    assert true_lift / (pump_log.value(pump_log.optimum()) - behaviour_value) > 0.7
    result = json.loads(
        run("evaluate", "run", "--dataset", "later.csv", "--json", cwd=tmp_path, seconds=900).out
    )
    assert result["verdict"] == "better"
    assert result["lift_low"] < true_lift < result["lift_high"]
    assert result["logged_return"] == pytest.approx(behaviour_value, rel=0.1), (
        "the log cuts every episode short"
    )


@pytest.mark.slow
def test_a_box_policy_is_judged_where_the_log_covers_it(tmp_path, capsys):
    write_log(tmp_path / "wide", TwoKnobs(), 400, lambda _, __, draw: draw.uniform(LOW, HIGH), seed=1)
    write_log(tmp_path / "later", TwoKnobs(), 400, lambda _, __, draw: draw.uniform(LOW, HIGH), seed=2)
    write_log(
        tmp_path / "narrow", TwoKnobs(), 400, lambda _, __, draw: draw.uniform(LOW, LOW + (HIGH - LOW) / 20)
    )
    from tests.support.agents import BOX_OFFLINE

    preset, settings = BOX_OFFLINE["iql"]
    summary = train(tmp_path / "run", *settings, f"dataset.path={tmp_path / 'wide'}", preset=preset)
    assert {"action_error", "q_mean", "td_error"} == set(summary["validation"])
    env = TwoKnobs()
    policy = hvd_rl.load_policy(tmp_path / "run")
    env.reset()
    true = sum(0.5**room * env.step(action)[1] for room, action in enumerate(policy.act(np.arange(2))))
    result = evaluated(capsys, tmp_path / "run", tmp_path / "later", updates=750)
    assert (result["verdict"], result["estimated_return"]) == ("better", pytest.approx(true, abs=0.15))
    result = evaluated(capsys, tmp_path / "run", tmp_path / "narrow", updates=250)
    assert (result["verdict"], result["untried_share"], result["lift"]) == ("unknown", 1, None)


@pytest.mark.slow
def test_values_far_beyond_the_logs_returns_are_warned_about_though_the_rewards_allow_them(
    loans, tmp_path, capsys
):
    (tmp_path / "loss.py").write_text(
        "def loss(networks, batch, key):\n    return (networks.online(batch.observation).q[:, 0] - 300) ** 2\n"
    )
    more = f"agent.loss={tmp_path}/loss.py:loss", "train.updates=500"
    train_on_loans(tmp_path / "run", loans.folder / "log.csv", *more)
    assert "the log's own returns lie between -500 and 10" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not OPEN_BANDIT, reason="needs HVD_RL_OPEN_BANDIT")
def test_the_uniform_policy_on_the_open_bandit_log_has_its_known_estimates(tmp_path, capsys, monkeypatch):
    columns = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
    named = [f"dataset.columns.{role}={name}" for role, name in columns.items()]
    # The dates are left out, or only the last stretch of this learning logger would count.
    named += ["dataset.one_step=true", "dataset.columns.ignore=[timestamp]"]
    train(tmp_path, f"dataset.path={OPEN_BANDIT}", *named, "train.updates=1", preset="offline")
    nothing_seen = SeenEpisodes([], is_complete=True)  # as is true of the uniform policy
    monkeypatch.setattr("hvd_rl.ope.judged_log.read_seen_episodes", lambda _: nothing_seen)
    result = evaluated(capsys, tmp_path, OPEN_BANDIT, "evaluation.epsilon=1")
    plain, normalised = (result["estimates"][name] for name in ("importance_sampling", "self_normalized"))
    assert (plain["estimated_return"], normalised["estimated_return"]) == pytest.approx(
        (0.003, 0.0032), abs=5e-5
    )
    assert (normalised["low"], normalised["high"]) == pytest.approx((0.0016, 0.0048), abs=2e-4)
    assert (round(result["largest_weight"]), round(result["effective_sample_size"])) == (178, 656)
    assert result["logged_return"] == pytest.approx(0.0069)


@pytest.mark.slow
def test_an_action_that_the_log_never_had_in_a_state_is_not_taken_there(tmp_path):
    generator = np.random.default_rng(0)
    level = generator.integers(0, 10, 6000)
    boosts = (generator.random(6000) < 0.1) & (level >= 3)  # it pays wherever it is allowed
    columns = {
        "level": level,
        "action": np.where(boosts, "boost", "wait"),
        "reward": boosts + generator.random(6000),
    }
    pump_log.write_table(tmp_path / "log.csv", columns)
    train(tmp_path / "run", f"dataset.path={tmp_path / 'log.csv'}", "dataset.one_step=true", preset="offline")
    assert (
        hvd_rl.load_policy(tmp_path / "run").act({"level": np.arange(10)}).tolist()
        == ["wait"] * 3 + ["boost"] * 7
    )
