"""A job whose result is not in its mirror never counts as done, and the same command sends the result."""

import json
import shutil
import socket

import pytest

import hvd_rl
from hvd_rl.runs.remote_sync.sync import RemoteSync
from hvd_rl.runs.remote_sync.writer import MirrorWriter
from hvd_rl.storage import remote_folder
from tests.runs.mirrors import newest_number, snapshot
from tests.support.jobs import BIN, QUICK, TINY, Job, run, summary_of, train, wait_for
from tests.support.marks import slow
from tests.support.relay import Relay

GOAL = ["train.stop_at_return=1", "evaluation.every_env_steps=128"]


class Outage:
    """Puts a file in the place of a mounted mirror. As a callback it does so at the first evaluation."""

    def __init__(self, mirror):
        self._mirror = mirror
        self._aside = mirror.with_name("aside")

    def begin(self):
        if self._mirror.is_dir():
            self._mirror.rename(self._aside)
            self._mirror.touch()

    def on_evaluation(self, metrics):
        self.begin()

    def end(self):
        self._mirror.unlink()
        self._aside.rename(self._mirror)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(RemoteSync, "finish", lambda sync: sync.uploader.finish(patience_seconds=0.3))


@pytest.mark.parametrize(("more", "status"), [([], "finished"), slow(GOAL, "stopped")])
def test_train_raises_until_the_mirror_has_the_result(tmp_path, impatient, monkeypatch, capsys, more, status):
    folder, mirror = tmp_path / "run", tmp_path / "mirror"
    config = hvd_rl.load_config("cartpole", [*TINY, *more, f"checkpoint.mirror={mirror}"])
    outage = Outage(mirror)
    for _ in range(2):
        with pytest.raises(hvd_rl.JobError, match="The same command there sends the rest") as raised:
            hvd_rl.train(config, folder, callbacks=[outage])
        held = summary_of(folder)
        assert (raised.value.exit_status, held["status"], held["stop_reason"]) == (
            75,
            "stopped",
            "checkpoint.mirror",
        )
    assert "finished" not in capsys.readouterr().err
    shutil.copytree(folder, tmp_path / "copy")
    policy = (folder / "policy.npz").read_bytes()

    outage.end()
    monkeypatch.undo()
    summary = hvd_rl.train(config, folder)
    assert summary == summary_of(folder) == summary_of(mirror)
    assert (summary["status"], summary["env_steps"]) == (status, held["env_steps"])
    assert summary.get("stop_reason") == ("train.stop_at_return" if more else None)
    assert (mirror / "policy.npz").read_bytes() == policy
    assert train(tmp_path / "copy", *TINY, *more) == summary == summary_of(tmp_path / "copy")


@pytest.mark.slow
def test_a_job_that_is_killed_while_it_waits_has_not_said_finished(tmp_path, monkeypatch):
    seen = []
    send_summary = MirrorWriter._send_summary

    def look_first(writer):
        seen.append(summary_of(tmp_path / "run")["status"])
        send_summary(writer)

    monkeypatch.setattr(MirrorWriter, "_send_summary", look_first)
    assert train(tmp_path / "run", *TINY, f"checkpoint.mirror={tmp_path / 'mirror'}")["status"] == "finished"
    assert seen == ["stopped"]


@pytest.mark.slow
def test_a_job_that_a_callback_stopped_raises_too(tmp_path, impatient):
    outage = Outage(tmp_path / "mirror")
    outage.on_evaluation = lambda metrics: outage.begin() or True
    settings = [*TINY, "evaluation.every_env_steps=128", f"checkpoint.mirror={tmp_path / 'mirror'}"]
    with pytest.raises(hvd_rl.JobError, match="sends the rest"):
        hvd_rl.train(hvd_rl.load_config("cartpole", settings), tmp_path / "run", callbacks=[outage])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["train", "supervise", "sweep", "sagemaker"])
def test_commands_exit_with_75_and_then_send_the_result(tmp_path, how):
    folder, mirror = tmp_path / "run", tmp_path / "mirror"
    settings = [*TINY, "cluster.threads=1", "cluster.stall_seconds=30", f"checkpoint.mirror={mirror}"]
    words = ["train", "cartpole", *settings, "--run", folder]
    env = {}
    if how == "supervise":
        words = ["supervise", BIN / "horovodrun", "-np", 2, BIN / "hvd-rl", *words]
    elif how == "sweep":
        words = ["sweep", *words[1:], "--seeds", 1]
    elif how == "sagemaker":
        values = dict(setting.split("=") for setting in settings) | {"config": "cartpole", "run": str(folder)}
        words = ["sagemaker"]
        env = {"SM_HPS": json.dumps(values), "SM_MODEL_DIR": str(tmp_path / "model")}

    outage = Outage(mirror)
    with Job(*words, env=env) as job:
        wait_for(lambda: list(folder.rglob("config.yaml")), 300)
        outage.begin()
        assert job.finish().status == 75, job.err
    (summary_file,) = folder.rglob("summary.json")
    assert summary_of(summary_file.parent)["status"] == "stopped"

    outage.end()
    run(*words, env=env)
    assert summary_of(summary_file.parent)["status"] == "finished"
    here, there = snapshot(folder), snapshot(mirror)
    results = [name for name in here if name.endswith(("summary.json", "policy.npz"))]
    assert len(results) == 3
    assert all(here[name] == there[name] for name in results)


@pytest.mark.slow
def test_a_cut_upload_gives_one_warning_and_no_traceback(bucket, tmp_path):
    settings = [*QUICK, "train.env_steps=100_000_000", "checkpoint.every_seconds=0.5", "cluster.threads=1"]
    with Relay(bucket.port) as relay:
        words = [
            "train",
            "cartpole",
            *settings,
            f"checkpoint.mirror={bucket.url('run')}",
            "--run",
            tmp_path / "run",
        ]
        with Job(*words, env={"AWS_ENDPOINT_URL": relay.url}) as job:
            wait_for(lambda: newest_number(bucket), 300)
            relay.cut_upload_of(b"learner.npz")
            wait_for(lambda: relay.dropped > 12)
            relay.mend()
            job.process.terminate()
            assert job.finish().status == 75
    assert "Traceback" not in job.err
    assert job.err.count("warning: The mirror is delayed") == 1


def test_a_server_that_never_answers_is_named_and_given_up(bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(remote_folder, "_SILENT_SECONDS", 0.5)
    monkeypatch.setattr(remote_folder, "_ANSWER_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{frozen.getsockname()[1]}")
        for use in (
            lambda: train(tmp_path / "run", *TINY, f"checkpoint.mirror={bucket.url('run')}"),
            lambda: hvd_rl.open_dataset(bucket.url("log.csv")),
        ):
            with pytest.raises(hvd_rl.JobError, match="no answer within 1 s"):
                use()
            assert f"waiting for an answer from s3://{bucket.name}" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
