"""MLflow in a local folder and W&B offline, through their own clients. Nothing may leave the host."""

import importlib
import json
import os
import select
import signal
import socket
import struct
import sys
import threading

import pytest

import hvd_rl
from hvd_rl.console import Console
from hvd_rl.training.tracking import tracker
from hvd_rl.training.tracking.tracker import Tracker
from tests.support import jobs
from tests.support.jobs import PROGRAMS, TINY, metrics_of

SHORT = [*TINY, "train.env_steps=768", "evaluation.every_env_steps=256", "actors.processes=1"]


@pytest.fixture(autouse=True)
def nothing_is_sent(monkeypatch, tmp_path):
    """Any request would come to this proxy."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY", "MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING"):
            monkeypatch.setenv(name, "")
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        yield
        assert not select.select([proxy], [], [], 0)[0]


def kill_and_resume(run, *overrides):
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # MLflow would hold its telemetry back of its own accord
    words = [*SHORT, "checkpoint.every_seconds=0", *overrides]
    jobs.run(
        PROGRAMS / "killed_midway.py", run, *words, program="python", status=-signal.SIGKILL, seconds=600
    )
    lost = metrics_of(run)[-2:]
    resumed = jobs.run(
        "train", "cartpole", *words, "exploration.ladder=true", "--allow-changes", "--run", run
    )
    assert " failed (" not in resumed.err and "not answered" not in resumed.err
    assert lost[0]["env_steps"] == 512 and not [line for line in lost if line in metrics_of(run)]
    return metrics_of(run)


@pytest.mark.slow
def test_mlflow_holds_the_numbers_of_the_metrics_file_after_a_kill_and_a_resume(tmp_path, monkeypatch):
    lines = kill_and_resume(tmp_path / "run", "tracking.backend=mlflow", f"tracking.uri={tmp_path}/my store")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    client = importlib.import_module("mlflow").MlflowClient(f"sqlite:///{tmp_path}/my store/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("hvd_rl").experiment_id])
    held = [
        (point.key, point.step, point.value)
        for key in run.data.metrics
        for point in client.get_metric_history(run.info.run_id, key)
    ]
    assert sorted(held) == sorted(
        (key, line["env_steps"], value) for line in lines for key, value in line.items()
    )
    assert (run.info.status, run.info.run_name, run.data.params["env.id"]) == (
        "FINISHED",
        "run",
        "CartPole-v1",
    )
    assert (run.data.params["exploration.ladder"], run.data.tags["now.exploration.ladder"]) == (
        "false",
        "true",
    )


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, whose records may be cut into pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    header_bytes = 7  # of the file, and of each piece
    whole_record, last_piece = 1, 4
    data = file.read_bytes()
    position = header_bytes
    pieces = b""
    while position + header_bytes <= len(data):
        _checksum, length, kind = struct.unpack_from("<IHB", data, position)
        position += header_bytes
        pieces += data[position : position + length]
        position += length
        left_in_block = -position % 32768
        if left_in_block < header_bytes:  # padding
            position += left_in_block
        if kind in (whole_record, last_piece):
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_wandb_holds_the_numbers_of_the_metrics_file_after_a_kill_and_a_resume(tmp_path, monkeypatch):
    lines = kill_and_resume(tmp_path / "run", "tracking.backend=wandb", "tracking.uri=offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")  # another id would have left two
    records = list(wandb_records(file))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [{key: value for key, value in row.items() if key[0] != "_"} for row in rows] == lines
    assert {item.key: item.value_json for item in records[1].run.config.update}["env.id"] == '"CartPole-v1"'


@pytest.mark.slow
def test_a_store_that_cannot_be_written_does_not_end_training_and_catches_up_later(tmp_path, capfd):
    (tmp_path / "store").write_text("in the way")
    config = hvd_rl.load_config(
        "cartpole", [*SHORT, "tracking.backend=mlflow", f"tracking.uri={tmp_path}/store"]
    )
    assert hvd_rl.train(config, tmp_path / "run")["status"] == "finished"
    assert "mlflow failed (FileExistsError" in capfd.readouterr().err
    (tmp_path / "store").unlink()
    for _ in range(2):
        hvd_rl.train(config, tmp_path / "run")
    client = sys.modules["mlflow"].MlflowClient(f"sqlite:///{tmp_path}/store/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("hvd_rl").experiment_id])
    assert len(client.get_metric_history(run.info.run_id, "env_steps")) == len(metrics_of(tmp_path / "run"))


@pytest.mark.slow
def test_wandb_takes_up_its_run_again_after_a_failure(tmp_path):
    warnings = []
    config = hvd_rl.load_config("cartpole", ["tracking.backend=wandb", "tracking.uri=offline"])
    offline = Tracker(config, tmp_path, lambda text, **_: warnings.append(text))
    offline.publish(1)  # of a file that is not there yet
    jobs.wait_for(lambda: warnings)
    (tmp_path / "metrics.jsonl").write_text('{"env_steps": 1}\n')
    offline.close("finished")
    sys.modules["wandb"].teardown()
    assert len(warnings) == 1 and "FileNotFoundError" in warnings[0]
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert sum(record.HasField("history") for record in wandb_records(file)) == 1


def test_a_tracker_that_hangs_holds_up_neither_training_nor_the_end(tmp_path, monkeypatch, capsys):
    released = threading.Event()
    monkeypatch.setattr(tracker, "import_extra", lambda *_: None)
    monkeypatch.setattr(tracker, "_CLOSING_SECONDS", 0.3)
    monkeypatch.setattr(Tracker, "_send", lambda *_: released.wait(60))
    hanging = Tracker(hvd_rl.load_config("cartpole", ["tracking.backend=mlflow"]), tmp_path, Console().warn)
    hanging.publish(0)
    hanging.publish(5)
    hanging.close("finished")
    released.set()
    assert "mlflow has not answered" in capsys.readouterr().err


def test_a_missing_client_is_named_with_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(hvd_rl.InputError, match=r"pip install '.\[wandb\]'"):
        Tracker(hvd_rl.load_config("cartpole", ["tracking.backend=wandb"]), tmp_path, print)
