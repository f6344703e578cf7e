"""Reports on runs whose numbers are known."""

import base64
import csv
import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from hvd_rl import InputError
from hvd_rl.experiments.report.aggregate import aggregate
from hvd_rl.experiments.report.curves import curves_of, phase_seconds
from hvd_rl.experiments.report.estimates import interquartile_mean
from hvd_rl.experiments.report.grouping import group
from hvd_rl.experiments.report.runs import read_runs
from tests.experiments.made_up import command, logged_run

HOSTILE = "=<img src=//127.0.0.1:9/x onerror=alert(1)>$\\frac$ {{7*7}} 試"
SCORES = {
    ("CartPole-v1", "dqn"): [8, 10, 12],
    ("CartPole-v1", "rainbow"): [14, 16, 18],
    ("Acrobot-v1", "dqn"): [-200, -150, -100],
    ("Acrobot-v1", "rainbow"): [-190, -110, -120],
}


@pytest.fixture
def study(tmp_path):
    for (env, agent), scores in SCORES.items():
        for seed, score in enumerate(scores):
            settings = f"env.id={env}", f"agent.name={agent}", f"seed={seed}", f"cluster.threads={seed + 1}"
            logged_run(tmp_path / "study" / env / f"{agent}-{seed}", score, *settings)
    return tmp_path / "study"


def tasks_of(*paths):
    return {task.name: task for task in group(read_runs(paths).runs, [])}


def hostile_runs(folder):
    logged_run(folder / "=1+1<script>", -2.5, f"env.id='{HOSTILE}'", f"agent.initial_weights='/{HOSTILE}'")
    logged_run(folder / "@plain", 3.0, f"env.id='{HOSTILE}'")


def test_the_page_has_the_scores_and_settings_and_the_figures_are_saved(study, tmp_path):
    logged_run(study / "late", 999, "seed=3", status=None, lines=4)
    outputs = "--out", tmp_path / "r.html", "--csv", tmp_path / "s.csv", "--figures", tmp_path / "figures"
    assert "12 finished, 1 unfinished" in command("report", study, study / "late", *outputs)
    text = " ".join(re.sub(r"<[^>]*>", " ", (tmp_path / "r.html").read_text()).split())
    assert "dqn 10 5.032 to 14.97 1,000 steps 3 of 4 8; 10; 12" in text
    assert "agent.noisy false true false true" in text
    assert "cluster.threads" not in text
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    scored = {
        (row["task"], row["variant"], int(row["seed"])): float(row["eval_return"])
        for row in rows
        if row["eval_return"]
    }
    assert scored == {
        (*key, seed): score for key, scores in SCORES.items() for seed, score in enumerate(scores)
    }
    assert [row["env_steps"] for row in rows if row["status"] == "unfinished"] == ["400"]
    assert len([*(tmp_path / "figures").iterdir()]) == 3 * (1 + 2 * 5)
    with Image.open(tmp_path / "figures/CartPole-v1-train_return-by-env_steps.png") as figure:
        assert {(0, 114, 178), (213, 94, 0)} <= {
            colour for _, colour in figure.convert("RGB").getcolors(1 << 20)
        }


def test_curves_average_the_finished_seeds_and_time_is_split_without_overlap(study):
    logged_run(study / "late", 999, "seed=3", status="failed", lines=4)
    dqn = tasks_of(study)["CartPole-v1"].variants[0]
    curves = curves_of(dqn, "seconds", "train/return")
    assert np.array(curves.mean) == pytest.approx(np.array([range(2, 21, 2), range(1, 11)]))
    assert (curves.margin[-1], len(curves.others)) == (pytest.approx(4.969, abs=1e-3), 1)
    spent = phase_seconds(tasks_of(study)["Acrobot-v1"].variants[0])
    assert {phase: seconds for phase, seconds in spent.items() if seconds} == {
        "learning": 7.5,
        "allreduce": 2.5,
        "waiting": 5,
        "other": 5,
    }


def test_the_time_of_an_ended_run_includes_its_final_evaluation(tmp_path):
    summary = '{"status": "finished", "seconds": 30, "phase_seconds": {"acting": 9, "learning": 10, "evaluating": 8}}'
    (logged_run(tmp_path / "run", 1) / "summary.json").write_text(summary)
    spent = phase_seconds(tasks_of(tmp_path)["CartPole-v1"].variants[0])
    assert {phase: seconds for phase, seconds in spent.items() if seconds} == {
        "learning": 10,
        "evaluating": 8,
        "other": 12,
    }


def test_tasks_are_scaled_by_their_own_range_or_by_baselines(study, tmp_path):
    logged_run(study / "alone", 9, "agent.name=c51")
    tasks = list(tasks_of(study).values())
    baselines = tmp_path / "baselines.csv"
    across = aggregate(tasks, None)
    # dqn has 0, 0.2, 0.4 and 0, 0.5, 1. Rainbow has 0.6, 0.8, 1 and 0.1, 0.9, 0.8.
    assert {label: estimate.value for label, estimate in across.estimates.items()} == pytest.approx(
        {"dqn": 0.275, "rainbow": 0.775}
    )
    assert across.left_out == ["c51 (scored on 1 of 2 tasks)"]
    baselines.write_text("task,low,high\nCartPole-v1,0,20\nAcrobot-v1,-200,0\nPong,-21,15\n")
    assert aggregate(tasks, baselines).estimates["dqn"].value == pytest.approx((0.25 + 0.4 + 0.5 + 0.5) / 4)
    for text, message in [
        ("task,low,high\nCartPole-v1,0,20", "no line for the task Acrobot-v1"),
        ("task,low,high\nCartPole-v1,5,5", "line 2: low and high"),
        ("game,random,human", "should begin with"),
    ]:
        baselines.write_text(text)
        with pytest.raises(InputError, match=message):
            aggregate(tasks, baselines)


def test_runs_are_pooled_only_if_they_differ_in_nothing_but_the_seed(tmp_path):
    logged_run(tmp_path / "a", 1, "optimizer.learning_rate=0.1")
    logged_run(tmp_path / "b", 2, "optimizer.learning_rate=0.2", "seed=1")
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    logged_run(tmp_path / "heavy", 3, "env.kwargs.mass=2")
    logged_run(tmp_path / "logged", None, "dataset.path=/data/shop.csv", preset="offline")
    tasks = tasks_of(tmp_path)
    assert list(tasks) == [
        "CartPole-v1",
        "CartPole-v1, env.kwargs.mass=2",
        "offline from shop.csv",
    ]
    first = next(iter(tasks.values()))
    assert {variant.label: variant.scores for variant in first.variants} == {
        "dqn, optimizer.learning_rate=0.1": [1],
        "dqn, optimizer.learning_rate=0.2": [2],
    }
    assert [run.name for run in first.repeats] == [str(tmp_path / "copy")]


@pytest.mark.parametrize("name", ["variable:env.kwargs.level=LEVEL", "file:env.kwargs.level=city.json"])
def test_runs_whose_argument_stood_for_something_else_are_not_pooled(name, tmp_path):
    for seed, digest in enumerate(["aaaa", "aaaa", "bbbb"]):
        logged_run(tmp_path / str(seed), seed + 1, f"seed={seed}", inputs={name: [digest]})
    (task,) = tasks_of(tmp_path).values()
    assert {variant.label: variant.scores for variant in task.variants} == {
        "dqn, env.kwargs.level digest=aaaa": [1, 2],
        "dqn, env.kwargs.level digest=bbbb": [3],
    }


def test_damaged_and_half_written_runs_are_listed(tmp_path):
    torn = logged_run(tmp_path / "torn", 5, status=None)
    broken = logged_run(tmp_path / "broken", 5)
    with (torn / "metrics.jsonl").open("ab") as file:
        file.write(b'[1]\n\xff\n{"env_steps": NaN, "seconds": "x"}\n{"env_steps": 11')
    with (broken / "config.yaml").open("a") as file:
        file.write("what: [")
    logged_run(tmp_path / "empty", None, "agent.name=c51", status=None, lines=0)
    assert "2 unfinished, 1 unreadable" in command("report", tmp_path, "--out", tmp_path / "r.html")
    assert read_runs([torn]).runs[0].last("env_steps") == 1000
    for path, message in [(broken, "config.yaml"), (tmp_path / "nothing", "neither a run nor a sweep")]:
        with pytest.raises(InputError, match=message):
            command("report", path, "--out", tmp_path / "r.html")


def test_names_and_values_stay_text_in_the_page_the_figures_and_the_csv(tmp_path, monkeypatch):
    hostile_runs(tmp_path)
    monkeypatch.chdir(tmp_path)
    command("report", "=1+1<script>", "@plain", "--out", "r.html", "--csv", "s.csv")
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "<img src=//" not in page
    assert "&lt;img src=//127.0.0.1:9/x onerror=alert(1)&gt;$\\frac$ {{7*7}} 試" in page
    figure = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', page)[1]))
    assert "$\\frac$" in "".join(figure.itertext())
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    assert [(row["task"], row["run"], row["eval_return"]) for row in rows] == [
        (f"'{HOSTILE}", "'=1+1<script>", "-2.5"),
        (f"'{HOSTILE}", "'@plain", "3.0"),
    ]


def test_a_report_replaces_only_what_a_report_wrote(tmp_path):
    run = logged_run(tmp_path / "run", 1, lines=1)
    page = tmp_path / "r.html"
    table = tmp_path / "s.csv"
    words = "report", run, "--out", page, "--csv", table, "--figures", tmp_path
    table.write_text("mine")
    with pytest.raises(InputError, match="no report wrote it"):
        command(*words)
    assert (table.read_text(), page.exists()) == ("mine", False)
    table.unlink()
    assert "Replaced" not in command(*words)
    assert "Replaced 11 " in command(*words)
    with pytest.raises(InputError, match="named for two outputs"):
        command("report", run, "--out", page, "--csv", page)


@pytest.mark.slow
def test_chromium_shows_the_page_without_an_error_a_request_or_sideways_scrolling(study, tmp_path):
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "this test needs Chromium on PATH"
    hostile_runs(study)
    file = tmp_path / "r.html"
    complaints = []
    requests = []
    command("report", study, "--out", file)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: complaints.append(happening))
        page.on("request", lambda request: requests.append(request.url))
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(file.as_uri(), wait_until="networkidle")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert (
                page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length")
                == 1 + 3 * 5
            )
        assert HOSTILE in page.locator("h2").all_inner_texts()
    assert complaints == []
    assert {url for url in requests if not url.startswith("data:")} == {file.as_uri()}


def test_any_metric_is_plotted_and_an_interval_ends_at_the_tasks_cap(tmp_path):
    for seed, score in enumerate([490, 480, 300]):
        run = logged_run(
            tmp_path / str(seed), score, f"seed={seed}", lines=1, eval_returns=[500, 2 * score - 500]
        )
        with (run / "metrics.jsonl").open("a") as file:
            file.write(
                '{"env_steps": 200, "seconds": 3, "train/kl": 1, "train/info/../x": 2, "train/other": 3}\n'
            )
    words = "report", tmp_path, "--out", tmp_path / "r.html", "--metric"
    command(*words, "kl")
    page = (tmp_path / "r.html").read_text()
    assert re.findall(r'alt="(.*?) against', page) == ["train/info/../x", "train/kl", "loss"]
    assert "157.7 to 500*" in page  # 423.3 plus or minus 265.6
    with pytest.raises(InputError, match="Did you mean train/other"):
        command(*words, "train/otter")


def test_labels_hold_only_what_tells_a_tasks_variants_apart(tmp_path):
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text("def loss(*arguments): ...\n")
    runs = {
        "plain": [],
        "old loss": [f"agent.loss={tmp_path}/old/mine.py:loss"],
        "new loss": [f"agent.loss={tmp_path}/new/mine.py:loss"],
        "c51": ["agent.name=c51", f"agent.loss={tmp_path}/new/mine.py:loss"],
        "other task": ["env.id=Acrobot-v1", f"agent.loss={tmp_path}/new/mine.py:loss"],
    }
    for score, (name, settings) in enumerate(runs.items()):
        logged_run(tmp_path / "runs" / name, score, *settings)
    tasks = tasks_of(tmp_path / "runs")
    assert {variant.label: variant.scores for variant in tasks["CartPole-v1"].variants} == {
        "dqn": [0],
        "dqn, agent.loss=old/mine.py:loss": [1],
        "dqn, agent.loss=new/mine.py:loss": [2],
        "c51": [3],
    }
    (alone,) = tasks["Acrobot-v1"].variants
    assert (alone.label, alone.label_across_tasks) == ("dqn", "dqn, agent.loss=new/mine.py:loss")


def test_a_mixed_report_names_an_own_agent_by_its_class_and_marks_unequal_lengths(tmp_path, monkeypatch):
    (tmp_path / "hlgauss.py").write_text(
        "from hvd_rl.agents.q_learning.dqn import DQN\nclass HLGauss(DQN): ...\n"
    )
    monkeypatch.chdir(tmp_path)
    logged_run(tmp_path / "runs/hl", 5, "agent.name=hlgauss.py:HLGauss", lines=3)
    logged_run(tmp_path / "runs/dqn", 7, lines=12)
    for score, agent in enumerate(["c51", "rainbow"]):
        logged_run(tmp_path / "runs" / agent, score, f"agent.name={agent}", "env.kwargs.mode=hard", lines=0)
    command("report", "runs", "--out", "r.html", "--csv", "r.csv")
    page = (tmp_path / "r.html").read_text()
    figures = "".join(base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)', page))
    text = re.sub(r'base64,[^"]+', "", page) + figures + (tmp_path / "r.csv").read_text()
    assert "HLGauss (after 300 steps)" in figures and "dqn (after 1,200 steps)" in figures
    assert [unwanted for unwanted in (str(tmp_path), "null", 'class="warning"') if unwanted in text] == []


def test_a_task_with_more_seeds_weighs_no_more_across_tasks():
    assert interquartile_mean([[0.0] * 6, [1.0] * 2]).value == pytest.approx(0.5)


def test_no_secret_that_a_runs_files_hold_is_in_the_report(tmp_path):
    for seed, key in enumerate(["sk-first-0123456789", "sk-second-0123456789"]):
        run = logged_run(
            tmp_path / str(seed),
            None,
            f"seed={seed}",
            "env.kwargs.api_key=replaced-below",
            lines=0,
            status="failed",
            error=f"{key} was refused",
        )
        config = run / "config.yaml"
        config.write_text(re.sub("api_key: .*", f"api_key: {key}", config.read_text()))
        assert key in config.read_text()
        change = {"key": "env.kwargs.api_key", "old": f"sk-earlier-0123456789{seed}", "env_steps": seed}
        (run / "changes.jsonl").write_text(json.dumps(change))
    assert "2 failed" in command(
        "report", tmp_path, "--out", tmp_path / "r.html", "--csv", tmp_path / "r.csv"
    )
    text = (tmp_path / "r.html").read_text() + (tmp_path / "r.csv").read_text()
    assert "was refused" in text and "0123456789" not in text
