"""Agents with memory on the mock driver. It computes nothing, so these check counts and placement."""

import json

import pytest

from hvd_rl.envs.recurrent_tasks import Cue
from tests.mock_gpu import Counts, environment
from tests.support.jobs import run, train_each
from tests.support.logs import write_log
from tests.support.memory import QUICK_REPLAY, SHORT_CUE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [1, 2])
def test_replay_rollouts_and_a_log_run_all_their_updates(ranks, tmp_path):
    write_log(tmp_path / "log", Cue(3), 30)
    atari = ["actors.envs=2", "replay.capacity=2000", "train.batch_size=160", "train.warmup_env_steps=256"]
    atari += ["train.env_steps=512", "train.round_env_steps=128", "train.updates_per_env_step=0.03125"]
    on_gpu = [*SHORT_CUE, "actors.policy_device=gpu"]
    runs = [
        ("r2d2", [*on_gpu, *QUICK_REPLAY, "train.updates_per_env_step=0.125"]),
        ("ppo-memory", [*on_gpu, "train.env_steps=512", "train.round_env_steps=256", "replay.device=cpu"]),
        (
            "offline-cql",
            [*on_gpu, "agent.memory=gru", f"dataset.path={tmp_path / 'log'}", "train.updates=50"],
        ),
        ("atari-r2d2", [*atari, "evaluation.episodes=0"]),
    ]
    runs = [(preset, overrides, tmp_path / preset) for preset, overrides in runs]
    summaries = train_each(runs, ranks, 1500, environment(tmp_path / "counts"))
    assert [summary["updates"] for summary in summaries] == [96, 32, 50, 8]
    assert Counts.read(tmp_path / "counts").launches > 186 * 8 * 2 * ranks  # a cell turns at every step
    job = run("evaluate", tmp_path / "r2d2", "--json", env=environment())
    assert json.loads(job.out)["episodes"] == 20
