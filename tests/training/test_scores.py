"""Runs that take minutes. `benchmarks/scores.py` has the presets' scores over several seeds."""

import shutil

import numpy as np
import pytest

from tests.support.jobs import Job, metrics_of, run, summary_of, train_each, wait_for
from tests.support.logs import write_cartpole_log

pytestmark = pytest.mark.slow


def test_cartpole_stopped_on_two_ranks_is_solved_on_one_and_on_three(tmp_path):
    first = tmp_path / "2"
    with Job("train", "cartpole", "--run", first, ranks=2) as job:
        wait_for(lambda: (first / "metrics.jsonl").exists() and len(metrics_of(first)) > 10, 300)
        job.process.terminate()
        job.finish()
    stopped = summary_of(first)
    assert (stopped["status"], stopped["env_steps"] < 30_000) == ("stopped", True)
    for ranks in (1, 3):
        shutil.copytree(first, copy := tmp_path / str(ranks))
        run("train", "cartpole", "--run", copy, ranks=ranks, seconds=900)
        summary = summary_of(copy)
        assert (summary["resumed_from_updates"], summary["replay_restored"]) == (
            stopped["updates"],
            stopped["env_steps"],
        )
        assert summary["updates"] == (60_000 - 1000) // 16
        assert summary["eval_return"] >= 475


def test_cql_and_bcq_beat_a_mixed_log_and_bc_matches_it(tmp_path):
    logged = np.mean(write_cartpole_log(tmp_path / "log", 200, epsilons=(0.3, 0.6, 0.8, 1.0)))
    settings = [
        f"dataset.path={tmp_path / 'log'}",
        "env.id=CartPole-v1",
        "train.updates=2500",
        "evaluation.every_updates=null",
    ]
    runs = [["offline", [*settings, f"agent.name={name}"], tmp_path / name] for name in ("cql", "bcq", "bc")]
    cql, bcq, bc = (summary["eval_return"] for summary in train_each(runs, 2, seconds=1200))
    print(f"log {logged}, cql {cql}, bcq {bcq}, bc {bc}")
    assert min(cql, bcq) > 1.5 * logged
    assert bc >= 0.9 * logged
