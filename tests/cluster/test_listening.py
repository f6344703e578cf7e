"""The addresses on which a job's processes listen."""

import contextlib
import ipaddress
import time

import psutil
import pytest

from tests.support.jobs import QUICK, Job, summary_of, wait_for


@pytest.mark.slow
def test_a_job_on_one_host_listens_on_loopback_only(tmp_path):
    run = tmp_path / "run"
    sockets = set()
    with Job("train", "cartpole", *QUICK, "train.env_steps=100_000_000", "--run", run, ranks=2) as job:
        launcher = psutil.Process(job.process.pid)

        def watch():
            """Notes the sockets of the launcher and its ranks. Returns whether the job has ended."""
            time.sleep(0.2)
            for process in [launcher, *launcher.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    for connection in process.net_connections("inet"):
                        sockets.add((process.pid, connection.status, connection.laddr.ip))
            return job.process.poll() is not None

        wait_for(lambda: watch() or any(file.stat().st_size for file in run.glob("metrics.jsonl")), 300)
        # A rank only listens until its peer has connected, and that connection then has the same address.
        expected = {(launcher.pid, "LISTEN"), *((job.rank(rank).pid, "ESTABLISHED") for rank in (0, 1))}
        (run / "STOP").touch()
        wait_for(lambda: job.process.poll() is not None or watch())
    assert summary_of(run)["status"] == "stopped"
    assert expected <= {(pid, status) for pid, status, _ in sockets}
    assert [
        (pid, status, ip) for pid, status, ip in sockets if not ipaddress.ip_address(ip).is_loopback
    ] == []
