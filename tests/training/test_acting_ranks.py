"""Jobs in which some ranks only act, under the real horovodrun."""

import json
import signal
import time

import numpy as np
import pytest

import hvd_rl
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.training.acting_ranks.messages import rows_as_bytes, rows_from_bytes
from tests.support.agents import AGENTS, BOX_ONLINE, ONLINE
from tests.support.envs import TWO_ROOMS_Q
from tests.support.jobs import (
    OVERFLOWING,
    QUICK,
    Job,
    factory,
    metrics_of,
    run_script,
    summary_of,
    the_error,
    train,
    train_each,
    wait_for,
)
from tests.support.memory import QUICK_REPLAY, memory_env

ONE_THREAD = "cluster.threads=1"
ENDLESS = [*QUICK, *factory("Forever", sleep=0.002), "train.env_steps=1_000_000", ONE_THREAD]
ENDLESS += ["evaluation.max_episode_steps=5"]


def outcomes(runs, ranks):
    return run_script("train_each.py", json.dumps(runs, default=str), "--go-on", ranks=ranks)


def test_rows_reach_the_learner_that_holds_their_env_unchanged():
    env_ids = np.array([2, 2, 3, 5, 5])
    rows = {"frame": np.arange(20, dtype=np.uint8).reshape(5, 2, 2), "info": np.zeros((5, 0))}
    rows["ended"] = np.array([True, False, True, False, True])
    parts = [rows_as_bytes(env_ids, rows, envs) for envs in (range(3, 4), range(4, 5), range(5, 9))]
    got_ids, got = rows_from_bytes(list(map(memoryview, parts)))
    assert got_ids.tolist() == [3, 5, 5]
    assert {name: (column.dtype, column.tolist()) for name, column in got.items()} == {
        name: (column.dtype, column[2:].tolist()) for name, column in rows.items()
    }


def test_acting_ranks_change_nothing_in_the_experiment_and_need_no_folder(tmp_path):
    settings = [*QUICK, "evaluation.episodes=5", ONE_THREAD]
    alone = train(tmp_path / "alone", *settings)
    own_folders = tmp_path / "rank-{rank}"
    longer = [*settings, "train.env_steps=1536", "cluster.learners=2"]
    runs = [
        ("cartpole", [*settings, "cluster.learners=1"], own_folders),
        ("cartpole", longer, tmp_path / "alone"),
    ]
    divided, resumed = train_each(runs, ranks=3)

    for key in ("env_steps", "updates", "episodes", "train_return", "eval_returns", "weights_sha256"):
        assert divided[key] == alone[key], key
    assert (divided["world_size"], divided["learners"]) == (3, 1)
    assert [path.name for path in tmp_path.glob("rank-*")] == ["rank-0"]
    assert metrics_of(tmp_path / "rank-0")[-2]["time/exchanging_seconds"] > 0

    assert (resumed["resumed_from_updates"], resumed["replay_restored"]) == (alone["updates"], 1024)
    assert resumed["transitions"] == [768, 768]
    assert len(set(resumed["weights_sha256"])) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "learners", "direct"), [(3, 1, True), (5, 2, True), (3, 2, False)])
def test_every_online_agent_learns_the_known_answer(tmp_path, ranks, learners, direct):
    layout = [f"cluster.learners={learners}", f"cluster.direct_sum={direct}", ONE_THREAD]
    agents = {name: AGENTS[name] for name in (ONLINE if learners == 1 else ("rainbow", "ppo"))}
    runs = [(preset, [*overrides, *layout], tmp_path / name) for name, (preset, overrides) in agents.items()]
    for name, summary in zip(agents, train_each(runs, ranks), strict=True):
        assert summary["eval_return"] == 2, name
        assert len(summary["weights_sha256"]) == learners
        if name not in ("ppo", "impala", "munchausen", "btr"):
            q_values = hvd_rl.load_policy(tmp_path / name).q_values(np.arange(2))
            assert q_values == pytest.approx(TWO_ROOMS_Q, abs=0.1), name


@pytest.mark.slow
def test_memory_masks_boxes_and_vector_envs_give_what_as_many_ranks_of_the_usual_kind_would(tmp_path):
    """One acting rank computes the actions of all envs in one call, as a lone rank does, so even the bits agree."""
    recurrent = ["env.id=hvd_rl/Cue-v0", *QUICK_REPLAY, "evaluation.episodes=3"]
    experiments = {
        "r2d2": ("r2d2", recurrent),
        "masks": ("cartpole", [*QUICK, *factory("Masked")]),
        "nested": ("cartpole-ppo", [*factory("Nested"), "train.env_steps=1024", "evaluation.episodes=3"]),
        "memory-ppo": ("cartpole-ppo", [*memory_env("Echo"), "agent.memory=gru", "train.env_steps=1024"]),
        "uneven-rounds": ("cartpole", [*QUICK, "actors.envs=5", "train.env_steps=1027"]),
        "no-overlap": ("cartpole", [*QUICK, "train.overlap_acting=false", "replay.prioritized=true"]),
        **BOX_ONLINE,
    }

    def trained(ranks, *layout):
        runs = [
            (preset, [*overrides, ONE_THREAD, *layout], tmp_path / f"{name}-{ranks}")
            for name, (preset, overrides) in experiments.items()
        ]
        summaries = run_script("train_each.py", json.dumps(runs, default=str), ranks=ranks)
        return {
            name: (s["weights_sha256"], s["eval_returns"])
            for name, s in zip(experiments, summaries, strict=True)
        }

    assert trained(2, "cluster.learners=1") == trained(1)


@pytest.mark.slow
def test_a_seed_fixes_the_weights_and_a_run_resumes_on_every_layout_with_its_whole_replay(tmp_path):
    settings = [*QUICK, *factory("Jittery"), "actors.envs=6", "replay.prioritized=true", ONE_THREAD]
    runs = [("cartpole", [*settings, "cluster.learners=2"], tmp_path / name) for name in ("first", "second")]
    layouts = [3, 1, 4, 2]
    runs += [
        (
            "cartpole",
            [*settings, f"cluster.learners={count}", f"train.env_steps={1280 + 256 * job}"],
            tmp_path / "first",
        )
        for job, count in enumerate(layouts)
    ]
    first, second, *resumed = train_each(runs, ranks=4)
    assert first["weights_sha256"] == second["weights_sha256"]
    assert [summary["learners"] for summary in resumed] == layouts
    assert [summary["replay_restored"] for summary in resumed] == [1024, 1280, 1536, 1792]
    whole = train(tmp_path / "whole", *settings, "train.env_steps=2048")
    assert resumed[-1]["updates"] == whole["updates"]


@pytest.mark.slow
def test_every_rank_hears_of_a_failure_and_the_next_job_works(tmp_path):
    one = ["cluster.learners=1", ONE_THREAD]
    breaking = [*QUICK, *factory("Faulty", fault="raise", victim=3, at=150), "actors.max_restarts=0"]
    overflowing = [*QUICK, *factory("Faulty", fault="penalty"), *OVERFLOWING]
    train(tmp_path / "elsewhere-2", *QUICK)
    (tmp_path / "elsewhere-0").mkdir()
    runs = [
        ("cartpole", [*breaking, *one], tmp_path / "broken"),
        ("cartpole", [*overflowing, "cluster.learners=2", ONE_THREAD], tmp_path / "infinite"),
        ("cartpole", [*QUICK, *one, "actors.envs=1"], tmp_path / "few"),
        ("offline", ["dataset.path=log.csv", *one], tmp_path / "offline"),
        ("cartpole", [*QUICK, *one], tmp_path / "good"),
        ("cartpole", [*QUICK, *one], tmp_path / "good"),
        ("cartpole", [*QUICK, *one, "seed=1"], tmp_path / "good"),
        ("cartpole", [*QUICK, *one, "train.env_steps=1280"], tmp_path / "elsewhere-{rank}"),
    ]
    broken, infinite, few, offline, good, again, other_seed, elsewhere = outcomes(runs, ranks=3)
    assert broken.startswith("JobError: rank 2: ")
    assert "the simulator broke" in broken
    assert manifests.newest(tmp_path / "broken/checkpoints").progress.env_steps == 512
    assert "is not finite" in infinite
    assert "actors.envs: 1 envs cannot be shared among 2 acting ranks" in few
    assert "an offline run has no envs to act in" in offline
    assert good["status"] == "finished"
    assert again["weights_sha256"] == good["weights_sha256"]
    assert "seed" in other_seed
    assert elsewhere["replay_restored"] == 1024, "the rank that has the run is the one to learn"
    assert elsewhere["rank"] == 1


@pytest.mark.slow
def test_a_file_that_only_the_acting_ranks_read_counts_as_the_runs_input(tmp_path):
    program = (
        "import gymnasium as gym\n"
        "def make(table):\n"
        "    open(table).read()\n"
        "    return gym.make('CartPole-v1')\n"
    )
    (tmp_path / "sim.py").write_text(program)
    for rank in "01":
        (tmp_path / rank).mkdir()
    settings = [
        *QUICK,
        f"env.factory={tmp_path}/sim.py:make",
        "env.kwargs.table=table.csv",
        "cluster.learners=1",
    ]

    def job(contents, steps):
        (tmp_path / "1/table.csv").write_text(contents)
        command = f'cd {tmp_path}/$HOROVOD_RANK && exec hvd-rl train cartpole "$@"'
        arguments = [*settings, f"train.env_steps={steps}", "--run", tmp_path / "run"]
        with Job("-c", command, "sh", *arguments, program="/bin/sh", ranks=2) as started:
            return started.finish()

    assert job("a", 512).status == 0
    assert "table.csv" in the_error(job("b", 768))


def endless_job(run, learners, *more):
    return Job("train", "cartpole", *ENDLESS, f"cluster.learners={learners}", *more, "--run", run, ranks=3)


def wait_until_it_learns(job, run):
    def has_learnt():
        assert job.process.poll() is None, job.finish().err
        return (run / "metrics.jsonl").exists() and "train/loss" in (run / "metrics.jsonl").read_text()

    wait_for(has_learnt)


@pytest.mark.slow
@pytest.mark.parametrize("learners", [1, 2])
def test_a_signal_to_an_acting_rank_stops_the_job_with_a_checkpoint(tmp_path, learners):
    with endless_job(tmp_path, learners) as job:
        wait_until_it_learns(job, tmp_path)
        job.rank(2).send_signal(signal.SIGTERM)
        job.finish(30)
    summary = summary_of(tmp_path)
    assert (summary["status"], summary["stop_reason"]) == ("stopped", "SIGTERM")
    assert manifests.newest(tmp_path / "checkpoints").progress.updates == summary["updates"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("learners", "how"), [(1, "kill"), (2, "kill"), (1, "suspend"), (2, "suspend")])
def test_a_lost_acting_rank_ends_the_job_with_one_message_and_a_lone_learner_saves_all(
    tmp_path, learners, how
):
    with endless_job(tmp_path, learners, "cluster.timeout_seconds=5") as job:
        wait_until_it_learns(job, tmp_path)
        getattr(job.rank(2), how)()
        lost_at = time.monotonic()
        assert job.finish(60).status != 0
        assert time.monotonic() - lost_at < 20
    assert "died or stopped answering" in the_error(job)
    summary = summary_of(tmp_path)
    assert summary["status"] == "failed"
    if learners == 1:
        assert manifests.newest(tmp_path / "checkpoints").progress.updates == summary["updates"] > 0


@pytest.mark.slow
def test_acting_ranks_outwait_learners_that_are_busy_for_longer_than_any_timeout(tmp_path):
    settings = [*QUICK, "train.env_steps=384", "cluster.learners=2", ONE_THREAD]
    limits = ["cluster.timeout_seconds=3", "cluster.stall_seconds=8", "cluster.direct_sum=false"]
    settings += [*limits, "train.updates_per_env_step=200"]
    (summary,) = train_each([("cartpole", settings, tmp_path)], ranks=3)
    assert summary["status"] == "finished"
    assert summary["phase_seconds"]["learning"] > 14, "or the test shows nothing"
