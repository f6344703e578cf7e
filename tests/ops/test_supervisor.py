"""An orchestrator sends one SIGTERM and reads one exit status."""

import signal
import sys

import pytest

from tests.support.jobs import BIN, QUICK, Job, factory, run, summary_of, wait_for


def long_job(folder, *more):
    settings = *QUICK, *factory("Forever", sleep=0.002), "train.env_steps=1_000_000", "cluster.threads=1"
    return [
        BIN / "horovodrun",
        "-np",
        2,
        BIN / "hvd-rl",
        "train",
        "cartpole",
        *settings,
        *more,
        "--run",
        folder,
    ]


def has_learnt(job, folder):
    assert job.process.poll() is None, job.finish().err
    return (folder / "metrics.jsonl").exists() and "train/loss" in (folder / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_a_preemption_waits_for_the_ranks_and_exits_with_75(tmp_path):
    with Job("supervise", *long_job(tmp_path, "checkpoint.every_seconds=0")) as job:
        wait_for(lambda: has_learnt(job, tmp_path))
        job.rank(1).suspend()  # for longer than horovodrun would wait
        job.process.send_signal(signal.SIGTERM)
        with pytest.raises(Exception, match="timed out"):
            job.process.wait(7)
        job.rank(1).resume()
        assert job.finish().status == 75, job.err
    assert (summary_of(tmp_path)["status"], summary_of(tmp_path)["stop_reason"]) == ("stopped", "SIGTERM")


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("STOP", 75), ("kill", 1)])
def test_a_stop_and_a_crash_differ_although_horovodrun_gives_1_for_both(tmp_path, ending, status):
    (tmp_path / "run").mkdir()
    with Job("supervise", *long_job(tmp_path / "run", "checkpoint.every_seconds=0")) as job:
        wait_for(lambda: has_learnt(job, tmp_path / "run"))
        if ending == "STOP":
            (tmp_path / "run/STOP").touch()
        else:
            job.rank(1).kill()
        assert job.finish().status == status, job.err


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 2", 2), ("kill -KILL $$", 137)])
def test_any_other_command_keeps_its_status(script, status):
    run("supervise", "sh", "-c", script, status=status)


def test_a_command_without_ranks_gets_the_signal_itself():
    waiting = "import time; print(flush=True); time.sleep(60)"
    with Job("supervise", sys.executable, "-c", waiting) as job:
        job.process.stdout.readline()
        job.process.send_signal(signal.SIGTERM)
        assert job.finish(20).status == 75


def test_a_missing_program_is_named():
    assert "no-such-program: cannot be run" in run("supervise", "no-such-program", status=2).err
