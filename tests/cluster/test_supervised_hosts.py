"""A supervised job on three test hosts, which come and go."""

import time

import pytest

from hvd_rl.runs.checkpoints import manifests
from tests.cluster.hosts import SLEEPY, some_hosts
from tests.cluster.programs import require
from tests.support.jobs import metrics_of, summary_of, wait_for

pytestmark = pytest.mark.slow
ENV_STEPS = 12_288


@pytest.mark.parametrize("learners", ["null", 1], ids=["all learn", "one learns"])
def test_it_loses_a_host_twice_gains_one_once_and_finishes_with_its_exact_updates(folder, learners):
    require("ip", "ss", "sshd", "ssh", "nsenter", "unshare", root=True)
    run = folder / "run"
    alive = folder / "alive"
    settings = [*SLEEPY, f"train.env_steps={ENV_STEPS}", "train.updates_per_env_step=0.5", "actors.envs=6"]
    settings += ["checkpoint.every_seconds=1", f"cluster.learners={learners}"]
    launcher = ["horovodrun", "--start-timeout", 300, "-np", "{ranks}", "-H", "{hosts}"]
    supervise = ["hvd-rl", "supervise", "--restarts", 2, "--hosts-command", f"cat {alive}"]

    def list_hosts(*listed):
        alive.with_suffix(".new").write_text("".join(f"{host.name}:1\n" for host in listed))
        alive.with_suffix(".new").replace(alive)

    def saved_updates():
        assert job.process.poll() is None, job.finish().err
        manifest = manifests.newest(run / "checkpoints")
        return manifest.progress.updates if manifest else 0

    def job_ids():
        return {path.name.partition("-")[0] for path in run.glob(".job/*-0")}

    def seconds_until_a_new_job_trains(event):
        earlier_ids = job_ids()
        began = time.monotonic()
        event()
        wait_for(lambda: saved_updates() and job_ids() - earlier_ids)
        resumed_from = saved_updates()
        wait_for(lambda: saved_updates() > resumed_from)
        return time.monotonic() - began

    with some_hosts(folder, 3) as (alpha, beta, gamma):
        list_hosts(alpha, beta, gamma)
        with alpha.start(
            *supervise, *launcher, "hvd-rl", "train", "cartpole", *settings, "--run", run
        ) as job:
            wait_for(saved_updates, 600)
            crash = seconds_until_a_new_job_trains(
                lambda: (gamma.kill_all_but_sshd(), list_hosts(alpha, beta))
            )
            growth = seconds_until_a_new_job_trains(lambda: list_hosts(gamma, alpha, beta))
            cut = seconds_until_a_new_job_trains(lambda: (beta.set_link("down"), list_hosts(gamma, alpha)))
            assert job.finish(600).status == 0, job.err

    print(
        f"training again {crash:.1f} s after a crash, {growth:.1f} s after a new host, {cut:.1f} s after a cut link"
    )
    starts = [line.rpartition(" ")[2] for line in job.err.splitlines() if "supervise: starting" in line]
    assert starts == ["alpha:1,beta:1,gamma:1", "alpha:1,beta:1", "alpha:1,beta:1,gamma:1", "alpha:1,gamma:1"]
    summary = summary_of(run)
    assert (summary["env_steps"], summary["updates"]) == (ENV_STEPS, (ENV_STEPS - 256) // 2)
    assert sum(summary["transitions"]) == ENV_STEPS
    steps = [line["env_steps"] for line in metrics_of(run)]
    assert steps == sorted(steps)
    assert max(crash, cut) < 30
