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
from unittest import mock

import pytest

import hvd_rl
from hvd_rl.console import Console
from hvd_rl.training.tracking import tracker
from hvd_rl.training.tracking.mlflow_keys import MlflowKeys
from hvd_rl.training.tracking.tracker import Tracker
from tests.support import jobs
from tests.support.jobs import PROGRAMS, TINY, metrics_of
from tests.training.wandb_server import wandb_server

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
        if select.select([proxy], [], [], 0)[0]:
            with proxy.accept()[0] as connection:
                pytest.fail(f"Something asked the proxy for {connection.recv(200)}")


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


def test_names_that_mlflow_would_confuse_get_a_key_each():
    keys = MlflowKeys()
    line = {"wait(s)": 3, "cost($)": 100, "cost(%)": 7, "a(b)": 1, "a_b_": 2}
    expected = {"wait_s_": 3, "cost_dollar_sign_": 100, "cost_percent_sign_": 7, "a_b__2": 1, "a_b_": 2}
    assert keys.renamed(line) == expected
    assert keys.renamed({"cost(%)": 8, "wait[s)": 4}) == {
        "cost_percent_sign_": 8,
        "wait_left_square_bracket_s_": 4,
    }


def send_lines(folder, lines, *overrides):
    """Tracks a run that has these metrics, and returns the warnings."""
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    warnings = []
    sender = Tracker(
        hvd_rl.load_config("cartpole", overrides), folder, lambda text, **_: warnings.append(text)
    )
    sender.publish(None)
    sender.close("finished")
    return warnings


@pytest.fixture
def fake_wandb(monkeypatch):
    """A client that only notes its calls."""
    client = mock.MagicMock()
    client.errors.UsageError = LookupError
    client.init.return_value.configure_mock(step=0, dir="files", offline=False)
    monkeypatch.setitem(sys.modules, "wandb", client)
    return client


def test_an_id_that_wandb_no_longer_knows_is_replaced_for_good(fake_wandb, tmp_path):
    def ids_opened():
        fake_wandb.init.reset_mock()
        assert send_lines(tmp_path, [{"env_steps": 1}], "tracking.backend=wandb") == []
        return [call.kwargs["id"] for call in fake_wandb.init.call_args_list]

    (first,) = ids_opened()
    fake_wandb.init.side_effect = [
        LookupError("The run has not been initialized."),
        mock.DEFAULT,
        mock.DEFAULT,
    ]
    tried, second = ids_opened()
    assert tried == first != second
    assert ids_opened() == [second]


def test_offline_wandb_gets_no_secret_and_may_not_report_errors(fake_wandb, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "true")
    settings = "env.kwargs.api_key=sk-0123456789abcdef", "tracking.backend=wandb", "tracking.uri=offline"
    assert send_lines(tmp_path, [{"env_steps": 1}], *settings) == []
    calls = str(fake_wandb.mock_calls)
    assert "env.kwargs.api_key" in calls and "0123456789abcdef" not in calls
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


@pytest.mark.slow
def test_mlflow_keeps_a_series_for_each_name_also_after_a_resume(tmp_path):
    names = ["wait(s)", "cost($)", "cost(%)", "a/./b", "a/../b", "x" * 300, "x" * 301]
    lines = [{"env_steps": step} | {name: number for number, name in enumerate(names, 10)} for step in (1, 2)]
    for count in (1, 2):
        assert (
            send_lines(tmp_path, lines[:count], "tracking.backend=mlflow", f"tracking.uri={tmp_path}/store")
            == []
        )
    client = sys.modules["mlflow"].MlflowClient(f"sqlite:///{tmp_path}/store/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("hvd_rl").experiment_id])
    series = [
        [point.value for point in client.get_metric_history(run.info.run_id, key)] for key in run.data.metrics
    ]
    assert sorted(map(sorted, series)) == [[1, 2], *([number] * 2 for number in range(10, 17))]


@pytest.mark.slow
def test_a_run_that_was_deleted_in_wandb_gets_a_new_id_and_all_its_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    lines = [{"env_steps": step} for step in (10, 20, 30)]
    with wandb_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        settings = "tracking.backend=wandb", f"tracking.uri={server.url}"
        for count in (1, 2):
            assert send_lines(tmp_path, lines[:count], *settings) == []
        (first_id,) = server.runs
        assert [line["env_steps"] for line in server.runs.pop(first_id)] == [10, 20]
        server.deleted.add(first_id)
        for _ in range(2):
            assert send_lines(tmp_path, lines, *settings) == []
        sys.modules["wandb"].teardown()
    (history,) = server.runs.values()
    assert [line["env_steps"] for line in history] == [10, 20, 30]


@pytest.mark.slow
def test_offline_wandb_sends_no_telemetry_and_keeps_no_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "true")  # its exporter would call out as the process ends
    words = [*SHORT, "tracking.backend=wandb", "tracking.uri=offline", "seed=987654321"]
    jobs.run("train", "cartpole", *words, "--run", tmp_path / "run")
    written = [file for file in (tmp_path / "run/wandb").rglob("*") if file.is_file()]
    assert any(file.suffix == ".wandb" for file in written)
    assert [file for file in written if b"seed=987654321" in file.read_bytes()] == []


@pytest.mark.slow
def test_a_secret_reaches_no_tracker(tmp_path):
    settings = (
        "env.kwargs.api_key=sk-0123456789abcdef",
        "tracking.backend=mlflow",
        f"tracking.uri={tmp_path}/store",
    )
    assert send_lines(tmp_path, [{"env_steps": 1}], *settings) == []
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"env.kwargs.api_key" in stored and b"0123456789abcdef" not in stored
