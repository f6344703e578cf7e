"""Real signals, crashes and hangs. Every process that is signalled belongs to the test's own job."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lz4.frame
import numpy as np
import psutil
import pytest

import hvd_rl
from hvd_rl.runs.array_files import unpack
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.specs.rows import NO_STEP, TERMINAL
from tests.support.jobs import (
    BIN,
    OVERFLOWING,
    PROGRAMS,
    QUICK,
    TINY,
    Job,
    factory,
    run,
    summary_of,
    the_error,
    train,
    wait_for,
)
from tests.support.marks import slow

ENDLESS = [*QUICK, "train.env_steps=100_000_000", "checkpoint.every_seconds=0"]


def committed(folder):
    return next(iter(manifests.committed_numbers(folder / "checkpoints")), 0)


@contextlib.contextmanager
def training(folder, *overrides, ranks=2):
    """A job that has taken a few checkpoints."""
    earlier = committed(folder)
    with Job("train", "cartpole", *ENDLESS, *overrides, "--run", folder, ranks=ranks) as job:
        wait_for(lambda: committed(folder) > earlier + 4 or job.process.poll() is not None)
        yield job


def shared_memory(job):
    files = set()
    for process in job.processes():
        with contextlib.suppress(psutil.Error):
            files |= {found.path for found in [*process.memory_maps(), *process.open_files()]}
    return [Path(file) for file in files if file.startswith("/dev/shm/")]


def assert_all_gone(job):
    wait_for(lambda: not job.processes(), 10)


@pytest.mark.parametrize(
    ("ranks", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM), slow(2, signal.SIGINT)]
)
def test_a_signal_stops_all_ranks_at_one_update_with_a_checkpoint(tmp_path, ranks, number):
    with training(tmp_path, ranks=ranks) as job:
        job.process.send_signal(number)
        assert job.finish(30).status != 0
        assert_all_gone(job)
    summary = summary_of(tmp_path)
    assert (summary["status"], len(set(summary["weights_sha256"]))) == ("stopped", 1), job.err
    assert ranks > 1 or job.status == 75
    manifest = manifests.read_manifest(tmp_path / "checkpoints", committed(tmp_path))
    assert (manifest.progress.updates, manifest.replay_complete) == (summary["updates"], True)


@pytest.mark.slow
def test_a_stop_with_a_full_atari_replay_fits_the_launchers_five_seconds(tmp_path):
    """Needs about 9 GB of memory."""
    with Job(PROGRAMS / "full_replay.py", tmp_path, ranks=2, program="python") as job:
        log = tmp_path / "metrics.jsonl"
        wait_for(lambda: job.process.poll() is not None or (log.exists() and "loss" in log.read_text()), 600)
        job.process.terminate()
        asked = time.time()
        job.finish(60)
    summary = summary_of(tmp_path)
    manifest = manifests.read_manifest(tmp_path / "checkpoints", committed(tmp_path))
    seconds = (tmp_path / "summary.json").stat().st_mtime - asked
    print(f"stopped in {seconds:.2f} s")
    assert (summary["status"], manifest.replay_complete, seconds < 5) == ("stopped", True, True)
    assert manifest.transitions > 990_000


def test_the_time_budget_stops_a_job_even_in_a_slow_round(tmp_path, capsys):
    slow = [*factory("Forever", sleep=0.002), "train.round_env_steps=1_000_000", "train.max_seconds=2"]
    began = time.monotonic()
    assert train(tmp_path, *ENDLESS, *slow)["stop_reason"] == "train.max_seconds is spent"
    assert "stopped by train.max_seconds at update" in capsys.readouterr().err
    assert time.monotonic() - began < 60


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("raise", "ValueError: the simulator broke"),
        ("segfault", "killed by SIGSEGV"),
        slow("hang", "hung: no answer"),
    ],
)
def test_a_failing_actor_is_restarted_and_its_episode_is_cut_not_ended(tmp_path, capsys, fault, told):
    faulty = factory("Faulty", fault=fault, at=3, once=str(tmp_path / "once"))
    summary = train(tmp_path / "run", *QUICK, *faulty, "actors.timeout_seconds=3")
    warning = capsys.readouterr().err
    assert told in warning
    assert "envs.py" in warning
    assert (summary["status"], summary["actor_restarts"], summary["transitions"]) == ("finished", 1, [1024])
    (segment,) = tmp_path.glob("run/checkpoints/replay/*")
    kinds = unpack(lz4.frame.decompress(segment.read_bytes()))["kind"]
    assert kinds[3] == NO_STEP
    assert TERMINAL not in kinds[:4]


def test_a_slow_but_healthy_env_is_left_alone(tmp_path):
    slow = [
        *factory("Forever", sleep=0.5),
        "actors.timeout_seconds=2",
        "actors.envs=8",
        "evaluation.episodes=0",
    ]
    assert train(tmp_path, *QUICK, *slow, "train.env_steps=8")["actor_restarts"] == 0


def test_the_warning_of_a_restart_hides_a_secret_that_the_env_quotes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hvd_rl.masking._known_secrets", {"the simulator": "***"})
    train(tmp_path / "run", *TINY, *factory("Faulty", fault="raise", once=str(tmp_path / "once")))
    assert "ValueError: *** broke\nRestart 1" in capsys.readouterr().err


def test_restarts_end_at_their_budget(tmp_path):
    with pytest.raises(hvd_rl.JobError, match=r"(?s)the simulator broke.*max_restarts is 2"):
        train(tmp_path, *QUICK, *factory("Faulty", fault="raise"), "actors.max_restarts=2")
    assert "the simulator broke" in summary_of(tmp_path)["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "told"),
    [("nan", "rank 1: env 3 ("), ("penalty", "the loss on rank 1 is not finite")],
)
def test_a_value_that_is_not_finite_on_rank_1_ends_the_job_and_spares_the_checkpoint(tmp_path, fault, told):
    faulty = [*factory("Faulty", fault=fault, victim=3, at=150), *OVERFLOWING]
    job = run("train", "cartpole", *ENDLESS, *faulty, "--run", tmp_path, ranks=2, status=1)
    assert told in the_error(job)
    assert "Traceback" not in job.err
    assert told in summary_of(tmp_path)["error"]
    manifest = manifests.read_manifest(tmp_path / "checkpoints", committed(tmp_path))
    state = unpack((tmp_path / "checkpoints" / manifest.learner["file"]).read_bytes())
    assert manifest.progress.updates > 0
    assert all(np.isfinite(array).all() for array in state.values())


def test_a_reward_beyond_float32_is_named(tmp_path):
    with pytest.raises(hvd_rl.JobError, match=r"env 0 .*the reward is 1e\+300"):
        train(tmp_path, *QUICK, *factory("Faulty", fault="infinite reward"))


@pytest.mark.parametrize(
    ("rank", "number", "told"),
    [(0, signal.SIGKILL, "Rank 0 died"), slow(1, signal.SIGSTOP, "Rank 1 stopped answering")],
)
def test_a_dead_or_frozen_rank_ends_the_job_and_is_named_once(tmp_path, rank, number, told):
    with training(tmp_path, "cluster.timeout_seconds=12") as job:
        job.rank(rank).send_signal(number)
        assert job.finish(60).status != 0
        assert_all_gone(job)
    assert told in the_error(job)
    assert (summary_of(tmp_path)["status"], summary_of(tmp_path)["error"][: len(told)]) == ("failed", told)


@pytest.mark.slow
def test_a_rank_stuck_in_its_own_code_is_ended_with_the_place(tmp_path):
    (tmp_path / "net.py").write_text(
        "import os, time\n\ndef build(x):\n    time.sleep(1000 * int(os.environ['HOROVOD_RANK']))\n    return x\n"
    )
    stuck = [f"agent.network={tmp_path}/net.py:build", "cluster.stall_seconds=15"]
    job = run("train", "cartpole", *QUICK, *stuck, "--run", tmp_path / "run", ranks=2, status=1, seconds=120)
    assert "Rank 1 made no progress" in the_error(job)
    assert 'net.py", line 4' in job.err


@pytest.mark.slow
def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_usable(tmp_path):
    big = ["agent.hidden_units=[256,256]"]
    first = train(tmp_path, *QUICK, *big)
    with Job("train", "cartpole", *ENDLESS, *big, "--run", tmp_path) as job:
        resource.prlimit(job.process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))  # needs no mount
        assert job.finish().status == 1
    assert "learner.npz: cannot be written" in the_error(job)
    assert not list(tmp_path.rglob("*.partial"))
    assert train(tmp_path, *QUICK, *big, "train.env_steps=1152")["resumed_from_updates"] == first["updates"]


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small file system")
def test_a_really_full_disk(tmp_path):
    script = f"""
        mount -t tmpfs -o size=1500k none {tmp_path}
        hvd-rl train cartpole $* --run {tmp_path}/run
        echo "status $?"
        mount -o remount,size=100m {tmp_path}
        hvd-rl train cartpole $* train.max_seconds=1 --run {tmp_path}/run --json
    """
    settings = [*ENDLESS, "checkpoint.keep=1000"]
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *settings]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"},
    )
    status, summary = done.stdout.splitlines()
    assert "No space left on device" in done.stderr
    assert status == "status 1"
    assert json.loads(summary)["resumed_from_updates"] > 0


@pytest.mark.parametrize("kills", [slow(1), slow(100)])
def test_chaos_every_restart_resumes_from_the_last_whole_checkpoint(tmp_path, kills):
    """With a checkpoint after every short round, a good share of the kills land inside one."""
    dice, last = random.Random(0), None
    # So that the death of any actor ends the job. One that evaluates would only be missed at the end.
    fragile = ["actors.max_restarts=0", "evaluation.episodes=0", "replay.capacity=2000"]
    for turn in range(kills + 1):
        with training(tmp_path, *fragile, ranks=dice.choice([2, 2, 2, 2, 3])) as job:
            memory = shared_memory(job)
            time.sleep(dice.random())
            victims = [job.actors(), [job.rank(0), job.rank(1)], [job.process]][turn % 3]
            dice.choice(victims).kill()
            assert job.finish(60).status != 0
            assert_all_gone(job)
        assert not any(file.exists() for file in memory)
        if last:
            assert f"resumed from checkpoints/{last.number:06d}" in job.err
            assert f"{last.progress.env_steps:,} steps, {last.progress.updates:,} updates" in job.err
            assert "damaged" not in job.err
            assert f"{last.transitions:,} transitions of replay" in job.err or not last.replay_complete
        last = manifests.read_manifest(tmp_path / "checkpoints", committed(tmp_path))


@pytest.mark.parametrize("faults", [slow(6), slow(200)])
def test_random_kills_and_freezes_leave_no_hang_no_orphan_and_nothing_in_shared_memory(tmp_path, faults):
    """Three jobs run at a time, since a frozen one only waits. So there are also more ranks than cores."""
    before = sorted(Path("/dev/shm").iterdir()), shutil.disk_usage("/dev/shm").used
    # Long rounds of cheap steps, so that most of a job's time goes to the loop that holds the sums.
    settings = [
        *ENDLESS,
        "train.updates_per_env_step=4",
        "evaluation.episodes=0",
        "cluster.timeout_seconds=10",
    ]

    def strike(turn):
        dice, folder = random.Random(turn), tmp_path / str(turn)
        ranks, while_training = dice.choice([2] * 9 + [3]), dice.random() < 0.75
        victim, number = dice.randrange(ranks), dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        with Job("train", "cartpole", *settings, "--run", folder, ranks=ranks) as job:
            wait_for(lambda: (folder / ".job/lock").exists() or job.process.poll() is not None)
            wait_for(lambda: not while_training or committed(folder) > 3 or job.process.poll() is not None)
            time.sleep(dice.random() * (0.5 if while_training else 3))
            assert job.process.poll() is None, job.finish().err
            process = job.rank(victim)
            assert any(found.path.startswith("/dev/shm/") for found in process.memory_maps())
            process.send_signal(number)
            assert job.finish(60).status != 0
            assert_all_gone(job)
        told = f"Rank {victim} {'died' if number == signal.SIGKILL else 'stopped answering'}"
        return None if f"error: {told}" in job.err else f"turn {turn}, {told}:\n{job.err}"

    with ThreadPoolExecutor(3) as pool:
        unnamed = list(filter(None, pool.map(strike, range(faults))))
    assert not unnamed, "\n".join(unnamed)
    assert (sorted(Path("/dev/shm").iterdir()), shutil.disk_usage("/dev/shm").used) == before
