"""When a rank acts: beside its updates or after them, with the same result."""

import os
import shutil

import pytest

import hvd_rl
from hvd_rl.training import envs
from tests.support.jobs import BIN, QUICK, factory, metrics_of, run, summary_of

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="overlapping needs two cores")


@pytest.mark.parametrize(
    ("cores", "overrides", "expected"), [(1, [], True), (2, [], False), (1, factory("Forever"), False)]
)
def test_only_a_bundled_game_on_one_core_takes_turns_with_the_learner(
    monkeypatch, cores, overrides, expected
):
    monkeypatch.setattr(envs, "cores_per_rank", lambda _: cores)
    assert envs.takes_turns(hvd_rl.load_config("cartpole", overrides), 1) == expected


@pytest.mark.slow
@needs_two_cores
def test_taking_turns_gives_the_weights_of_overlapping(tmp_path):
    train = ["train", "cartpole", *QUICK, "cluster.threads=1", "--run"]
    core = min(os.sched_getaffinity(0))
    run(*train, tmp_path / "overlap")
    run("-c", core, BIN / "hvd-rl", *train, tmp_path / "turns", program=shutil.which("taskset"))
    assert (
        summary_of(tmp_path / "turns")["weights_sha256"] == summary_of(tmp_path / "overlap")["weights_sha256"]
    )


@pytest.mark.slow
@needs_two_cores
def test_with_one_arithmetic_thread_the_policy_does_not_wait_for_a_chunk_of_updates(tmp_path):
    """The steps need a tenth of the updates' time. Behind the learner, they would last through the whole round."""
    settings = ["train.warmup_env_steps=256", "train.env_steps=1536", "train.updates_per_env_step=1"]
    run("train", "pong-cpu", *settings, "evaluation.episodes=0", "cluster.threads=1", "--run", tmp_path)
    _, first, *_, last, _ = [line for line in metrics_of(tmp_path) if "train/loss" in line]
    acting, learning = (last[key] - first[key] for key in ("time/acting_seconds", "time/learning_seconds"))
    assert acting < learning / 2
