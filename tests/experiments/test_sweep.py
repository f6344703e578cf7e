"""Sweeps as real processes: killed, stopped, resumed, failing, with several ranks and under a Slurm array."""

import json
import signal

import pytest

from hvd_rl.experiments.sweep.attempt import claim
from hvd_rl.experiments.sweep_files import read_failure
from hvd_rl.runs.config_file import read_config
from tests.experiments.made_up import command
from tests.support.envs import TwoRooms
from tests.support.jobs import QUICK, Job, factory, run, summary_of, the_error, train, wait_for
from tests.support.logs import write_log

ENDLESS = [*QUICK[1:], "train.env_steps=100000000"]


def finished(sweep):
    summaries = {file.parent: file.read_text() for file in sweep.rglob("summary.json")}
    return {folder for folder, text in summaries.items() if json.loads(text)["status"] == "finished"}


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


@pytest.mark.slow
def test_a_killed_sweep_finishes_without_repeating_work_and_each_run_is_as_if_alone(tmp_path):
    sweep = tmp_path / "sweep"
    settings = [*QUICK, "cluster.threads=1"]
    seeds = 3
    words = (
        "sweep",
        "cartpole",
        *settings,
        "agent.name=dqn,c51",
        "--seeds",
        seeds,
        "--run",
        sweep,
        "--parallel",
        1,
    )
    with Job(*words) as job:
        wait_for(lambda: len(finished(sweep)) == seeds and len([*sweep.rglob("launch.yaml")]) > seeds, 300)
        job.process.kill()
        wait_for(lambda: not job.processes(), 30)
    before = {folder: stamps(folder) for folder in finished(sweep)}
    assert len(before) == seeds
    assert run(*words).out.count(" finished ") == 2 * seeds
    assert {folder: stamps(folder) for folder in before} == before
    digests = set()
    for agent in ("dqn", "c51"):
        for seed in range(seeds):
            alone = train(tmp_path / f"{agent}{seed}", *settings, f"agent.name={agent}", f"seed={seed}")
            assert (
                summary_of(sweep / f"agent.name={agent}/seed={seed}")["weights_sha256"]
                == alone["weights_sha256"]
            )
            digests.add(alone["weights_sha256"][0])
    assert len(digests) == 2 * seeds


@pytest.mark.slow
def test_killing_the_sweep_ends_a_run_of_two_ranks_and_its_actors(tmp_path):
    sweep = tmp_path / "it's $(touch x); a sweep"
    with Job("sweep", "cartpole", *ENDLESS, "--seeds", 1, "--ranks", 2, "--run", sweep, cwd=tmp_path) as job:
        wait_for((sweep / "seed=0/metrics.jsonl").exists)
        assert job.rank(1) and job.actors()
        job.process.kill()
        wait_for(lambda: not job.processes(), 30)
    assert "2 ranks" in (sweep / "seed=0/output.log").read_text()
    assert [*tmp_path.iterdir()] == [sweep]


@pytest.mark.slow
def test_a_run_in_use_is_passed_over_and_a_signal_stops_the_others_with_checkpoints(tmp_path):
    with (
        claim(tmp_path / "seed=0"),
        Job("sweep", "cartpole", *ENDLESS, "--seeds", 3, "--parallel", 1, "--run", tmp_path) as job,
    ):
        wait_for((tmp_path / "seed=1/metrics.jsonl").exists)
        job.process.send_signal(signal.SIGINT)
        assert job.finish().status == 75
        assert not job.processes()
    assert "1 in use, 1 stopped, 1 waiting" in job.out
    assert summary_of(tmp_path / "seed=1")["status"] == "stopped"
    assert any(tmp_path.glob("seed=1/checkpoints/*/manifest.json"))
    refused = run("sweep", "cartpole", *ENDLESS, "agent.gamma=0.5", "--seeds", 3, "--run", tmp_path, status=2)
    assert "agent.gamma: 0.99 there, 0.5 now" in the_error(refused)


@pytest.mark.slow
def test_an_array_task_runs_its_share_and_a_failure_is_listed_without_holding_up_the_rest(tmp_path):
    write_log(tmp_path / "good", TwoRooms(), 20)
    grid = "dataset.path=gone,other,good,another"
    sweep = tmp_path / "sweep"
    words = "sweep", "offline", grid, "train.updates=20", "train.round_updates=5", "agent.hidden_units=[8]"
    array = {
        f"SLURM_ARRAY_TASK_{name}": value
        for name, value in {"ID": "1", "MIN": "1", "MAX": "2", "COUNT": "2"}.items()
    }
    job = run(*words, "--seeds", 1, "--run", sweep, "--parallel", 1, env=array, cwd=tmp_path, status=1)
    assert "1 failed, 1 finished" in the_error(job)
    assert str(tmp_path / "gone") in read_failure(sweep / "dataset.path=gone/seed=0")
    assert f"{sweep}/dataset.path=gone/seed=0/output.log" in the_error(job)
    assert finished(sweep) == {sweep / "dataset.path=good/seed=0"}
    assert read_config(sweep / "dataset.path=good/seed=0").cluster.threads
    told = command("report", sweep, "--out", tmp_path / "report.html")
    assert "1 finished, 1 failed, 2 not started" in told
    assert 'alt="loss against updates"' in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_run_that_is_killed_is_listed_and_tried_again_by_the_next_call(tmp_path):
    words = (
        "sweep",
        "cartpole",
        *QUICK,
        *factory("Forever"),
        "evaluation.episodes=0",
        "--seeds",
        1,
        "--run",
        tmp_path,
    )
    with Job(*words) as job:
        wait_for(job.actors)[0].parent().kill()
        assert job.finish().status == 1
    assert "Ended by signal 9" in the_error(job)
    run(*words)
    assert (finished(tmp_path), read_failure(tmp_path / "seed=0")) == ({tmp_path / "seed=0"}, None)
