"""One job on two hosts, started with `horovodrun -H` over real ssh."""

import json
import shutil
import time

import pytest

from tests.cluster.hosts import SLEEPY
from tests.support.jobs import ROOT, summary_of, the_error, wait_for
from tests.support.logs import write_cartpole_log

pytestmark = pytest.mark.slow
HOROVODRUN = ["horovodrun", "--start-timeout", 300, "-np", 2, "-H", "alpha:1,beta:1"]
TIMEOUT_SECONDS = 20


@pytest.mark.parametrize("shared", [True, False], ids=["shared folder", "separate folders"])
def test_a_cut_link_ends_the_job_on_both_hosts_and_the_same_command_resumes_it(hosts, folder, shared):
    alpha, beta = hosts
    run = (folder if shared else alpha.local) / "run"
    seen = [run] if shared else [host.disk / "run" for host in hosts]
    settings = ["checkpoint.every_seconds=0", f"cluster.timeout_seconds={TIMEOUT_SECONDS}"]
    command = [*HOROVODRUN, "hvd-rl", "train", "cartpole", *SLEEPY, *settings, "--run", run]
    launching = alpha if shared else beta  # so rank 0 is once local and once behind ssh

    def trained_a_little():
        numbers = [int(path.name) for path in seen[0].glob("checkpoints/[0-9]*") if path.name.isdigit()]
        return max(numbers, default=0) >= 6

    with launching.start(*command) as job:
        wait_for(lambda: trained_a_little() or job.process.poll() is not None, 600)
        assert job.process.poll() is None, job.finish().err
        assert {rank.environ()["HOROVOD_HOSTNAME"] for rank in (job.rank(0), job.rank(1))} == {
            "alpha",
            "beta",
        }
        beta.set_link("down")
        cut = time.monotonic()
        assert job.finish(TIMEOUT_SECONDS + 60).status != 0
        wait_for(lambda: not job.processes(), 60)
        print(f"both hosts ended {time.monotonic() - cut:.1f} s after the cut")
        # A rank that was not first to fail lingers for 10 seconds.
        assert time.monotonic() - cut < TIMEOUT_SECONDS + 25
    told = job.err
    assert [summary_of(path)["status"] for path in seen] == ["failed"] * len(seen)

    beta.set_link("up")
    with launching.start(*command) as job:
        assert job.finish(900).status == 0, job.err
    assert "missing" not in job.err
    for summary in map(summary_of, seen):
        assert (summary["status"], summary["world_size"], summary["env_steps"]) == ("finished", 2, 4096)
        assert summary["resumed_from_updates"] > 0
        assert summary["replay_restored"] >= 512
        assert summary["weights_sha256"][0] == summary["weights_sha256"][1]
    assert "stopped answering" in told


def refusal(hosts, *arguments, launcher=(), env=None):
    command = [*HOROVODRUN, *launcher, "hvd-rl", "train", *arguments, "--run", hosts[0].folder / "run"]
    with hosts[0].start(*command, env=env) as job:
        assert job.finish(600).status != 0
    assert not list(hosts[0].folder.glob("run/checkpoints/*"))
    return the_error(job)


def test_hosts_with_different_configs_refuse_to_start(hosts):
    for host, seed in zip(hosts, (3, 4), strict=True):
        (host.disk / "job.yaml").write_text(f"extends: cartpole\nseed: {seed}\n")
    assert "seed: 3 on rank 0, 4 on rank 1" in refusal(hosts, hosts[0].local / "job.yaml")


def test_hosts_with_different_releases_refuse_to_start(hosts):
    for host, version in zip(hosts, ("7.0", "7.1"), strict=True):
        package = shutil.copytree(ROOT / "hvd_rl", host.disk / "hvd_rl")
        shutil.copytree(ROOT / "configs", package / "presets")
        with (package / "__init__.py").open("a") as file:
            file.write(f"__version__ = {version!r}\n")
    message = refusal(hosts, "cartpole", env={"PYTHONPATH": str(hosts[0].local)})
    assert 'the version of hvd_rl: "7.0" on rank 0, "7.1" on rank 1' in message


def test_hosts_with_different_datasets_refuse_to_start(hosts):
    for host, episodes in zip(hosts, (6, 7), strict=True):
        write_cartpole_log(host.disk / "log", episodes)
    assert "the dataset's fingerprint" in refusal(hosts, "offline", f"dataset.path={hosts[0].local / 'log'}")


def test_a_host_without_the_named_interface_says_which_it_has(hosts):
    hosts[1].set_link("down")
    hosts[1].call("ip", "link", "set", "eth0", "name", "ens5", "up")
    message = refusal(hosts, "cartpole", launcher=["--network-interface", "eth0"])
    assert "beta has no network interface eth0, only lo, ens5" in message


def test_a_local_job_stays_on_loopback_on_a_host_whose_name_has_a_network_address(hosts, folder):
    def addresses():
        """Returns the addresses of all sockets on the host but its sshd's."""
        time.sleep(0.2)
        local_addresses = [line.split()[4] for line in hosts[0].call("ss", "-Htuan").splitlines()]
        return {address.rpartition(":")[0] for address in local_addresses if not address.endswith(":22")}

    seen = set()

    def note_addresses_until_the_end(job):
        seen.update(addresses())
        return job.process.poll() is not None

    train = ["hvd-rl", "train", "cartpole", *SLEEPY, "--run", folder / "run"]
    with hosts[0].start("horovodrun", "-np", 2, *train) as job:
        wait_for(lambda: note_addresses_until_the_end(job), 600)
        assert job.finish().status == 0, job.err
    assert seen == {"127.0.0.1"}


def test_doctor_reduces_across_hosts_and_notices_separate_folders(hosts):
    hosts[1].call("hostname", "unlisted")  # a host's own name need not resolve
    with hosts[0].start(*HOROVODRUN, "hvd-rl", "doctor", "--json", "--run", hosts[0].local / "run") as job:
        assert job.finish(600).status == 0, job.err
    report = json.loads(job.out.removeprefix("[0]<stdout>:"))
    assert report["hosts"] == ["alpha", "unlisted"]
    assert report["allreduce"]["ranks"] == 2
    assert [finding["verdict"] for finding in report["findings"] if finding["check"] == "sharing"] == [
        "warning"
    ]
