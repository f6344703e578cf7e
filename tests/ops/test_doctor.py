"""What `hvd-rl doctor` finds, and the cures that it names."""

import json
import re
from unittest import mock

import pytest
from typer.testing import CliRunner

from hvd_rl.cli.main import app
from hvd_rl.cluster import allreduce_check, host
from hvd_rl.cluster.allreduce_check import measure_allreduce
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import Placement
from hvd_rl.cluster.horovod import version as horovod_version
from hvd_rl.errors import JobError
from hvd_rl.ops import host_checks, training_check
from hvd_rl.ops.doctor import check_job
from tests.support.jobs import run

CPU = Placement("/CPU:0", "CPU", 1)


@pytest.mark.slow
def test_doctor_under_horovodrun_checks_every_rank_and_leaves_nothing_behind(tmp_path):
    job = run("doctor", "--json", "--run", tmp_path / "runs/new", ranks=2)
    report = json.loads(job.out.removeprefix("[0]<stdout>:"))
    ranks = {}
    for finding in report["findings"]:
        ranks.setdefault(finding["check"], []).extend(finding["ranks"])
    checks = [
        "versions",
        "horovod",
        "device",
        "cores",
        "memory",
        "/dev/shm",
        "run folder",
        "sharing",
        "allreduce",
        "training",
    ]
    assert ranks == {check: [0, 1] for check in checks}
    assert report["passed"]
    assert "learned the known answer" in report["findings"][-1]["text"]
    assert report["allreduce"]["ranks"] == 2
    assert report["allreduce"]["way"] == "direct sum in shared memory"
    assert 1e-7 < report["allreduce"]["latency_seconds"] < 5
    assert 1e5 < report["allreduce"]["bytes_per_second"] < 1e13
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_doctor_alone_starts_two_ranks_itself_and_fails_on_an_unusable_run_folder(tmp_path):
    (tmp_path / "file").touch()
    result = CliRunner().invoke(app, ["doctor", "--run", str(tmp_path / "file/run")])
    assert result.exit_code == 1
    assert re.search(
        r"^failed +run folder .*file: Not a directory\n +Choose another --run", result.stdout, re.MULTILINE
    )
    assert re.search(r"allreduce +correct on 2 ranks, .* latency [\d.,]+ ms, bandwidth", result.stdout)


@pytest.mark.parametrize(
    ("installed", "verdict", "cure"),
    [(None, "warning", "One rank trains without it"), ("0.28.1+tf2.19.0.e0123abcd", "failed", "2.19.0")],
)
def test_doctor_tries_no_allreduce_without_a_fitting_horovod(monkeypatch, tmp_path, installed, verdict, cure):
    for module in (host_checks, horovod_version):
        monkeypatch.setattr(module, "installed_version", lambda: installed)
    monkeypatch.setattr(training_check, "_train_and_act", lambda *_: [0, 1])
    checkup = check_job(tmp_path)
    (finding,) = [finding for finding in checkup.findings if finding.check == "horovod"]
    assert (finding.verdict, checkup.passed, checkup.allreduce) == (verdict, verdict != "failed", None)
    assert cure in finding.cure
    assert "hvd-rl install-horovod" in finding.cure


def test_a_sum_that_leaves_out_a_rank_is_caught(monkeypatch):
    ranks = Ranks()
    ranks.size = 2
    monkeypatch.setattr(ranks, "gather", lambda value: [value])
    monkeypatch.setattr(
        allreduce_check, "Allreduce", lambda *_: mock.Mock(side_effect=lambda tensor: tensor, direct=None)
    )
    with pytest.raises(JobError, match="wrong sum on rank 0"):
        measure_allreduce(ranks, CPU)


@pytest.mark.parametrize(
    ("reading", "value", "check", "cure"),
    [
        ("free_shared_memory_bytes", 64 * 2**20, host_checks.shared_memory, "--shm-size"),
        ("free_memory_bytes", 3e9, host_checks.memory, "--memory"),
        ("core_share", 0.5, host_checks.cores, "Start fewer"),
    ],
)
def test_a_host_too_small_for_four_ranks_gets_a_warning_with_its_cure(
    monkeypatch, reading, value, check, cure
):
    monkeypatch.setattr(host, reading, lambda *_: value)
    assert check(4).verdict == "warning"
    assert cure in check(4).cure
    monkeypatch.setattr(host, reading, lambda *_: value * 16)
    assert check(4).verdict == "ok"


def test_a_driver_without_a_gpu_is_noticed_unless_the_user_hid_it(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "pip install '.[gpu]'" in host_checks.device(CPU).cure
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert host_checks.device(CPU).verdict == "ok"


def test_a_learner_that_learns_the_wrong_answer_fails_the_check(monkeypatch):
    monkeypatch.setattr(training_check, "_train_and_act", lambda *_: [0, 0])
    assert training_check.check_training(Ranks(), CPU, judge_result=True).verdict == "failed"


@pytest.mark.parametrize(("capability", "is_too_old"), [((6, 0), True), ((7, 0), True), ((7, 5), False)])
def test_a_gpu_that_new_cudnn_has_dropped_is_told_the_last_that_supports_it(
    monkeypatch, capability, is_too_old
):
    monkeypatch.setattr(host_checks, "misses_a_gpu", lambda: False)
    monkeypatch.setattr(host_checks, "_device_fault", lambda _: "No algorithm worked!")
    monkeypatch.setattr(host_checks, "gpu_capability", lambda: capability)
    assert ("pip install nvidia-cudnn-cu12==9.10.2.21" in host_checks.device(CPU).cure) == is_too_old
