"""Verdicts, baselines, the page and the next month's log, on a campaign whose values are known."""

import html
import json
import re
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hvd_rl
from hvd_rl.cli import evaluate, explain
from hvd_rl.experiments.report.page import Report
from tests.support import campaign
from tests.support.campaign import GOLD, Campaign, customers, uniform_log, with_profits
from tests.support.jobs import SUPPORT, run, train

COLUMNS = [
    "dataset.columns.episode=customer",
    "dataset.columns.action=offer",
    "dataset.columns.reward=profit",
]
SMALL = ["agent.hidden_units=[16,16]", "train.updates=2000", "optimizer.decay_updates=2000"]
IN_ENV = [f"env.factory={SUPPORT / 'campaign.py'}:Campaign", "actors.envs=2", "actors.processes=1"]
PLANS = {"plan": np.array(["basic", "plus"]), "age": np.array([40, 40])}


def train_on(log, folder, *more):
    log.to_csv(folder.with_suffix(".csv"), index=False)
    train(folder, f"dataset.path={folder.with_suffix('.csv')}", *COLUMNS, *SMALL, *more, preset="offline")
    return folder


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    return train_on(uniform_log(1), tmp_path_factory.mktemp("campaign") / "january")


def holds(result, lift):
    return result["lift_low"] < lift < result["lift_high"] < result["lift_low"] + 1


def test_one_log_is_enough_and_the_verdict_is_from_its_latest_episodes(january):
    result = hvd_rl.evaluate(january, january.with_suffix(".csv"))
    assert (result["verdict"], result["episodes"], result["seen_episodes"]) == ("better", 450, 2550)
    assert holds(result, 1.25)
    assert min(period["period"] for period in result["periods"]) >= "2025-01-24"
    assert result["best_constant"]["action"] == "call"
    assert holds(result["best_constant"], 0.75)


def test_a_log_of_only_seen_episodes_gives_no_figure(january, capsys):
    uniform_log(1)[:2000].to_csv(part := january.with_name("part.csv"), index=False)
    evaluate.command(january, dataset=str(part))
    text = capsys.readouterr().out
    assert (
        "verdict: unknown. A verdict needs 10 episodes that the policy has not seen, and the log has 0"
        in text
    )
    assert "this policy" not in text


def test_python_returns_what_the_command_prints_and_since_cuts_the_log(january, capsys):
    grown = pd.concat([uniform_log(1), uniform_log(2)])
    grown.to_csv(file := january.with_name("grown.csv"), index=False)
    evaluate.command(january, dataset=str(file), since="2025-02-15", as_json=True)
    result = hvd_rl.evaluate(january, pl.from_pandas(grown), since="2025-02-15")
    assert result == json.loads(capsys.readouterr().out)
    assert result["episodes"] == (grown["date"] >= "2025-02-15").sum()
    assert [period["period"] for period in result["periods"]] == [
        f"week of 2025-02-{day}" for day in (10, 17, 24)
    ]


@pytest.mark.parametrize(
    ("baseline", "worth"),
    [
        ("action=mail", 0.5),
        ("column=rule", 0.75),
        (f"{SUPPORT / 'campaign.py'}:calls_the_young", 0.75),
        (lambda row: "none" if "profit" not in row and "offer" not in row else "peeked", 0),
    ],
)
def test_a_baseline_gets_its_paired_lift(january, baseline, worth):
    log = uniform_log(2)
    log["rule"] = np.where(log["age"] < 49, "call", "mail")
    result = hvd_rl.evaluate(january, log, baseline)
    assert holds(result, 1.75 - worth)
    assert (result["baseline_return"], result["logged_return"]) == pytest.approx((worth, 0.5), abs=0.15)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"baseline": "action=fax"},
            "--baseline action=fax: 'fax' is not among the actions call, mail, none",
        ),
        ({"baseline": "column=plan"}, "^the DataFrame: row 1: `plan` is .*, which is not among the actions"),
        ({"baseline": "column=rul"}, "has no column `rul`"),
        ({"baseline": lambda row: row["aeg"]}, "row 1: it raised KeyError: 'aeg'"),
        ({"baseline": "runs/absent"}, "is no run folder"),
        ({"since": "15/02/2025"}, "is no date of the form"),
        ({"since": "2026-01-01"}, "the last step of .* is on 2025-02-28"),
    ],
)
def test_a_bad_baseline_or_date_is_named(january, options, words):
    with pytest.raises(hvd_rl.InputError, match=words):
        hvd_rl.evaluate(january, uniform_log(2, count=200), **options)


def test_explored_predictions_are_the_next_log_and_its_logger_is_the_baseline(january, tmp_path):
    customers(2).to_csv(tmp_path / "customers.csv", index=False)
    hvd_rl.predict(january, tmp_path / "customers.csv", tmp_path / "decisions.csv", explore=0.3, seed=0)
    decisions = pd.read_csv(tmp_path / "decisions.csv")
    assert list(decisions)[4:] == ["action", "offer", "propensity", "q_call", "q_mail", "q_none"]
    assert (decisions["offer"] == decisions["action"]).all()
    is_best = decisions["offer"] == np.where(decisions["plan"] == "plus", "call", "mail")
    assert is_best.mean() == pytest.approx(0.8, abs=0.03)
    assert decisions["propensity"].to_numpy() == pytest.approx(np.where(is_best, 0.8, 0.1))

    with_profits(decisions).to_csv(tmp_path / "february.csv", index=False)
    months = [january.with_suffix(".csv"), tmp_path / "february.csv"]
    dataset = hvd_rl.open_dataset(
        months, columns={"episode": "customer", "action": "offer", "reward": "profit"}
    )
    assert [feature.name for feature in dataset.observation_spec.features] == ["plan", "age"]
    result = hvd_rl.evaluate(january, months)
    assert (result["logger_changed"], result["episodes"]) == ("2025-02-01", 3000)
    assert holds(result, 0.3 * 1.25), "over February's logger, and not over a blend with January's"


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, dict])
def test_a_frame_comes_back_with_its_decisions_and_calibrated_values(january, convert):
    frame = convert(PLANS)
    decisions = hvd_rl.predict(january, frame)
    assert type(decisions) is type(frame)
    assert list(decisions["offer"]) == ["mail", "call"]
    assert np.array(decisions["q_call"]) == pytest.approx([-1, 3], abs=0.35)


def test_an_export_from_python_has_the_policys_values(january, tmp_path):
    import onnxruntime

    assert hvd_rl.export(january, tmp_path / "model.onnx", columns=True)["agent"] == "brq"
    rows = {"plan": PLANS["plan"].astype(object), "age": PLANS["age"].astype(np.float32)}
    (q_values,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["q_values"], rows)
    assert q_values == pytest.approx(hvd_rl.load_policy(january).q_values(PLANS), abs=1e-4)


@pytest.fixture(scope="module")
def march(january):
    """Starts from January's policy, on a log with a new plan and a new action."""
    later = uniform_log(3, [*campaign.ACTIONS, "visit"], plans=("basic", "plus", GOLD))
    log = pd.concat([uniform_log(1), later])
    return train_on(log, january.with_name("<i>march"), f"agent.initial_weights={january}")


def test_retraining_learns_a_new_category_and_a_new_action(march):
    policy = hvd_rl.load_policy(march)
    rows = {"plan": np.array(["basic", "plus", GOLD]), "age": np.full(3, 40)}
    assert policy.task.action.labels == ("call", "mail", "none", "visit")
    assert pytest.approx(np.array([[-1, 3, 5], [8, 8, 8]]), abs=0.6) == policy.q_values(rows)[:, [0, 3]].T


def test_the_page_compares_with_last_months_run_and_users_text_stays_text(january, march, tmp_path):
    april = uniform_log(4, [*campaign.ACTIONS, "visit"], plans=("basic", "plus", GOLD))
    april.to_csv(tmp_path / "april.csv", index=False)
    explain.command(march, str(tmp_path / "april.csv"), tmp_path / "page.html", baseline=str(january))
    page = (tmp_path / "page.html").read_text()
    assert "<b>" not in page and "<i>" not in page
    text = " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())
    for words in ("It is better than the baseline", "New action: visit", f"New in plan: {GOLD}", "<i>march"):
        assert words in text
    lifts = {
        plan: float(re.search(rf"{plan} [\d,]+ episodes, 100% of decisions changed \+([\d.]+)", text)[1])
        for plan in ("basic", "plus")
    }
    assert lifts == pytest.approx({"basic": 8 - 0.5, "plus": 8 - 3}, abs=0.4)


def test_the_page_ranks_the_feature_that_decides_first(january, tmp_path):
    explain.command(january, str(january.with_suffix(".csv")), tmp_path / "page.html")
    text = " ".join(re.sub("<[^>]*>", " ", (tmp_path / "page.html").read_text()).split())
    plan, age = re.search(r"Decisions that change plan (\d+)% age (?:under )?(\d+)%", text).groups()
    assert (int(plan), int(age)) == pytest.approx((50, 0), abs=4)


@pytest.mark.parametrize("as_text", [False, True])
def test_an_env_gives_the_tables_columns_and_has_its_own_order_of_actions(january, tmp_path, as_text):
    online = [
        "train.updates=null",
        "train.env_steps=64",
        "train.warmup_env_steps=64",
        "evaluation.episodes=200",
    ]
    online += [f"dataset.action_labels={list(Campaign.LABELS)}", f"env.kwargs.plan_as_text={as_text}"]
    config = january / "config.yaml"
    summary = train(tmp_path / "run", *IN_ENV, *online, f"agent.initial_weights={january}", preset=config)
    assert summary["eval_return"] == pytest.approx(1.75, abs=0.35)
    if as_text:
        return

    def rule(observation):
        return "call" if observation["plan"] == 1 else "none"

    result = hvd_rl.evaluate(tmp_path / "run", baseline=rule, trust_code=True)
    assert set(np.subtract(result["returns"], result["baseline_returns"]).round(4)) == {0, 0.5}, (
        "the same seeds"
    )
    assert result["verdict"] == "better"
    assert holds(result, 0.25)
    assert hvd_rl.evaluate(tmp_path / "run", baseline=tmp_path / "run", trust_code=True)["lift"] == 0
    drawn = Report([tmp_path / "run"], None, ["svg"]).drawn
    assert any(b"lift over rule" in figure.files["svg"] for figure in drawn)


def test_a_run_without_traces_is_traced_from_its_log_or_else_gets_no_verdict(january, tmp_path):
    copy = shutil.copytree(january, tmp_path / "run")
    (copy / "seen_episodes.npz").unlink()
    grown = pd.concat([uniform_log(1), uniform_log(2)])
    assert hvd_rl.evaluate(copy, grown)["seen_episodes"] == 2550
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("january.csv", "gone.csv"))
    result = hvd_rl.evaluate(copy, grown)
    assert (result["verdict"], result["lift"]) == ("unknown", None)
    assert "--since" in result["reason"]
    assert hvd_rl.evaluate(copy, grown, since="2025-02")["verdict"] == "better"


@pytest.mark.slow
def test_on_noise_the_most_cautious_policy_is_picked_and_its_values_are_near_0(tmp_path):
    generator = np.random.default_rng(0)
    log = pd.DataFrame(generator.normal(size=(10_000, 5)), columns=["a", "b", "c", "d", "reward"])
    log["reward"] -= log["reward"].mean()
    log = log.assign(episode=log.index // 20, step=log.index % 20, action=generator.integers(0, 3, 10_000))
    summary = hvd_rl.train(hvd_rl.load_config("offline", {"dataset.path": log}), tmp_path / "run")
    assert (summary["picked"]["behaviour_weight"], summary["picked"]["evidence"]) == (10, False)
    assert hvd_rl.load_policy(tmp_path / "run").q_values(log).mean() == pytest.approx(0, abs=3)
    assert hvd_rl.evaluate(tmp_path / "run", log)["verdict"] == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["offline-continuous", "offline-td3-bc"])
def test_a_box_policy_goes_all_the_way_to_the_best_price(tmp_path, preset):
    generator = np.random.default_rng(0)
    price = generator.uniform(0, 10, 4000)
    log = {"x": generator.normal(size=4000), "action": price, "reward": 64 - (price - 8) ** 2}
    settings = {
        "dataset.path": log,
        "dataset.one_step": True,
        "agent.hidden_units": [64, 64],
        "train.updates": 3000,
    }
    hvd_rl.train(hvd_rl.load_config(preset, settings), tmp_path)
    prices = hvd_rl.load_policy(tmp_path).act({"x": np.linspace(-1, 1, 9)})
    assert prices.mean() == pytest.approx(8, abs=0.15)
    assert prices == pytest.approx(8, abs=0.5)


@pytest.mark.slow
def test_two_ranks_hold_out_and_record_the_same_episodes(january, tmp_path):
    settings = f"dataset.path={january.with_suffix('.csv')}", *COLUMNS, *SMALL
    run("train", "offline", *settings, "--run", tmp_path / "run", ranks=2)
    results = [hvd_rl.evaluate(folder, january.with_suffix(".csv")) for folder in (january, tmp_path / "run")]
    assert results[0]["seen_episodes"] == results[1]["seen_episodes"] == 2550
    assert results[0]["logged_return"] == results[1]["logged_return"]
