"""What a run keeps, and says, when it is stopped, fails or gives updates up."""

import resource
import shutil
import signal
import subprocess

import gymnasium as gym
import pytest

import hvd_rl
from hvd_rl.cluster.stopping import StopRequests
from tests.support.jobs import BIN, OVERFLOWING, QUICK, TINY, factory, metrics_of, run, the_error, train
from tests.support.logs import write_log
from tests.support.marks import slow


@pytest.mark.slow
def test_an_offline_run_with_priorities_that_stops_in_mid_round_resumes_to_the_same_bits(
    tmp_path, monkeypatch
):
    write_log(tmp_path / "log", gym.make("CartPole-v1"), 5)
    settings = (
        f"dataset.path={tmp_path / 'log'}",
        "replay.prioritized=true",
        "train.updates=300",
        "train.batch_size=8",
        "agent.hidden_units=[8]",
    )
    whole = train(tmp_path / "whole", *settings, preset="offline")
    from hvd_rl.learner.update_loop import UpdateLoop

    with monkeypatch.context() as patch:
        run_chunk, calls = UpdateLoop.run, []

        def stopping(loop, chunk, count, stop):
            calls.append(count)
            if len(calls) == 4:  # the second chunk of the second round
                patch.setattr(StopRequests, "reason", lambda _: "the test")
            return run_chunk(loop, chunk, count, len(calls) == 4)

        patch.setattr(UpdateLoop, "run", stopping)
        assert train(tmp_path / "parts", *settings, preset="offline")["updates"] == 151
    assert train(tmp_path / "parts", *settings, preset="offline")["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.parametrize("loss", [slow("all"), "one"])
def test_lost_replay_is_reported_once_and_later_checkpoints_are_whole(tmp_path, capsys, loss):
    settings = *TINY, "checkpoint.every_seconds=0", "checkpoint.keep=1"
    train(tmp_path, *settings)
    if loss == "all":
        shutil.rmtree(tmp_path / "checkpoints/replay")
    else:
        next((tmp_path / "checkpoints/replay").iterdir()).write_bytes(b"cut")
    second = train(tmp_path, *settings, "train.env_steps=384")
    assert "transitions are missing" in capsys.readouterr().err
    third = train(tmp_path, *settings, "train.env_steps=512")
    assert "warning" not in capsys.readouterr().err
    assert third["replay_restored"] == second["transitions"][0] >= 128


def test_an_env_that_fails_for_good_leaves_a_checkpoint_of_all_that_was_done(tmp_path):
    settings = (
        *TINY,
        *factory("Faulty", fault="raise", at=40, once=str(tmp_path / "once")),
        "actors.max_restarts=0",
    )
    with pytest.raises(hvd_rl.JobError, match="resumes from the checkpoint at update 0"):
        train(tmp_path / "run", *settings)
    assert train(tmp_path / "run", *settings)["replay_restored"] == 128


def test_a_failure_before_any_checkpoint_promises_none(tmp_path):
    with pytest.raises(hvd_rl.JobError, match="is not finite") as failure:
        train(tmp_path, *QUICK, *factory("Faulty", fault="penalty"), *OVERFLOWING, "train.eager=true")
    assert "checkpoint" not in str(failure.value)


def test_ctrl_c_in_python_takes_a_checkpoint_and_then_interrupts(tmp_path, monkeypatch):
    from hvd_rl.training.reporting import Reporter

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Reporter, "show", lambda *_: signal.raise_signal(signal.SIGINT))
        train(tmp_path, *TINY)
    assert train(tmp_path, *TINY)["replay_restored"] == 128


def test_the_learning_rate_reaches_its_end_though_max_kl_gives_updates_up(tmp_path):
    settings = "train.env_steps=256", "train.round_env_steps=64", "train.batch_size=32", "agent.max_kl=1e-12"
    rates = "optimizer.schedule=linear", "optimizer.learning_rate=0.01", "optimizer.final_learning_rate=0.002"
    summary = train(
        tmp_path, *settings, *rates, "evaluation.episodes=0", "train.eager=true", preset="cartpole-ppo"
    )
    assert summary["skipped_updates"] > summary["updates"]
    assert metrics_of(tmp_path)[-1]["train/learning_rate"] == pytest.approx(0.002)


def test_a_policy_with_probabilities_can_be_evaluated_by_sampling(tmp_path):
    """Untrained, it takes either door of TwoRooms about as often, while its likeliest way is always the same."""
    from hvd_rl.serving.playing import score
    from hvd_rl.serving.saved_run import open_run

    settings = (
        *factory("TwoRooms"),
        "train.env_steps=32",
        "train.round_env_steps=32",
        "train.batch_size=32",
        "train.epochs=1",
    )
    summary = train(
        tmp_path,
        *settings,
        "evaluation.episodes=40",
        "evaluation.sample=true",
        "train.eager=true",
        preset="cartpole-ppo",
    )
    assert len(set(summary["eval_returns"])) > 1
    assert score(open_run(tmp_path, trust_code=True))["returns"] == summary["eval_returns"]
    assert len(set(score(open_run(tmp_path, ["evaluation.sample=false"], trust_code=True))["returns"])) == 1


STUCK_POLICY = """import threading, time, keras
class Stuck(keras.layers.Layer):
    def call(self, x):
        while threading.current_thread() is not threading.main_thread():
            time.sleep(0.01)
        return x
def build(x):
    return Stuck()(x)
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["policy", "data"])
def test_a_stall_in_background_work_ends_the_job_with_its_place(tmp_path, where):
    (tmp_path / "learner.py").write_text(STUCK_POLICY)
    (tmp_path / "sitecustomize.py").write_text(
        "import threading, hvd_rl.datasets.opening as o\no.find_sources = lambda *_: threading.Event().wait()"
    )
    arguments, env = ["cartpole", *TINY, f"agent.network={tmp_path}/learner.py:build"], {}
    if where == "data":
        arguments, env = (
            ["offline", "dataset.path=log.csv"],
            {"PYTHONPATH": f"{tmp_path}:{hvd_rl.__path__[0]}/.."},
        )
    job = run(
        "train",
        *arguments,
        "cluster.stall_seconds=6",
        "--run",
        tmp_path / "run",
        status=1,
        seconds=90,
        env=env,
    )
    assert "made no progress" in the_error(job)
    assert ('learner.py", line' if where == "policy" else "in open_with") in job.err


def test_a_replay_beyond_the_address_limit_is_refused_with_the_size_that_fits(tmp_path):
    done = subprocess.run(
        [BIN / "hvd-rl", "train", "cartpole", "replay.capacity=400000000", "--run", tmp_path / "run"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "replay.capacity: 400,000,000 steps need 10.4 GB" in done.stderr
    assert "Use at most" in done.stderr


def test_the_hint_to_stop_a_job_can_be_pasted_into_a_shell(tmp_path, monkeypatch):
    monkeypatch.setattr("hvd_rl.runs.folder._try_lock", lambda file: False)
    monkeypatch.setattr("hvd_rl.runs.folder._LOCK_WAIT_SECONDS", 0)
    folder = tmp_path / "my run; $(false)"
    with pytest.raises(hvd_rl.InputError) as refusal:
        train(folder, *TINY)
    subprocess.run(
        str(refusal.value).partition("stop that job with: ")[2], shell=True, check=True, cwd=tmp_path
    )
    assert (folder / "STOP").exists()
