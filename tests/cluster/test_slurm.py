"""The sbatch template under a real Slurm, which lives inside the test's own two hosts."""

import contextlib
import functools
import os
import re
import time

import pytest

from tests.cluster.hosts import SLEEPY
from tests.cluster.programs import SYSTEM_PATH, require
from tests.support.jobs import QUICK, ROOT, summary_of, wait_for

pytestmark = pytest.mark.slow
CONFIG = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
AuthInfo=socket={state}/munge.socket,cred_expire=10
StateSaveLocation={state}
SlurmdSpoolDir={spool}
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/slurmd-%n.pid
SlurmctldLogFile={state}/slurmctld.log
SlurmdLogFile={state}/slurmd-%n.log
TmpFS={spool}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
SchedulerParameters=bf_interval=2
NodeName=alpha,beta CPUs=2
PartitionName=all Nodes=alpha,beta Default=YES State=UP
"""


class Slurm:
    """Runs Slurm's commands on the host that has the cluster."""

    def __init__(self, host, env):
        self.start = functools.partial(host.start, env=env)
        self.call = functools.partial(host.call, env=env)

    def submit(self, log, *arguments, minutes, margin):
        options = ["--parsable", "--cpus-per-task=1", f"--time={minutes}", f"--output={log}"]
        options.append(f"--export=ALL,STOP_MARGIN_SECONDS={margin}")
        return self.call("sbatch", *options, ROOT / "scripts/slurm.sbatch", *arguments)

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", number)))

    def wait(self, number, *states, restarts="0"):
        """Returns the job's fields once it has ended, or is in one of `states` after so many restarts."""

        def reached():
            time.sleep(1)
            job = self.job(number)
            ended = job["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED")
            is_in_state = job["JobState"] in states and job["Restarts"] == restarts
            return job if ended or is_in_state else None

        return wait_for(reached, 900)


@pytest.fixture
def slurm(flavoured, hosts, folder):
    require("slurmctld", "slurmd", "munged", "sbatch")
    state = folder / "slurm"
    state.mkdir()
    for host in hosts:  # PMIx looks for another host's socket at the path that its own has
        (host.disk / "spool").mkdir()
    (state / "slurm.conf").write_text(CONFIG.format(state=state, spool=hosts[0].local / "spool"))
    (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but the host has none to detect
    (state / "munge.key").touch(0o600)
    (state / "munge.key").write_bytes(os.urandom(128))
    env = {"SLURM_CONF": str(state / "slurm.conf"), "PATH": f"{flavoured}:{SYSTEM_PATH}", "HOME": str(folder)}
    cluster = Slurm(hosts[0], env)
    files = [f"--{name}-file={state}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    with contextlib.ExitStack() as running:
        running.enter_context(
            cluster.start("munged", "--foreground", f"--socket={state}/munge.socket", *files)
        )
        wait_for((state / "munge.socket").exists)
        log = state / "daemons.log"
        daemons = [
            running.enter_context(host.start("sh", "-c", f"exec {name} -D >>{log} 2>&1", env=env))
            for host, name in [(hosts[0], "slurmctld"), (hosts[0], "slurmd"), (hosts[1], "slurmd")]
        ]

        def ready():
            time.sleep(1)
            assert all(daemon.process.poll() is None for daemon in daemons), log.read_text()
            return cluster.call("sinfo", "--noheader", "--format=%t") == "idle"

        wait_for(ready)
        yield cluster


def test_template_stops_for_time_requeues_and_finishes(slurm, folder):
    run = folder / "run"
    log = folder / "job.log"
    # Ten minutes less this margin leave 40 seconds, and the run sleeps for longer.
    number = slurm.submit(log, run, "cartpole", *SLEEPY, "train.env_steps=20480", minutes=10, margin=560)
    assert slurm.wait(number, "PENDING", restarts="1")["JobState"] == "PENDING", log.read_text()
    stopped = summary_of(run)
    assert (stopped["status"], stopped["world_size"]) == ("stopped", 2)
    assert "train.max_seconds" in stopped["stop_reason"]

    slurm.call("scontrol", "update", f"JobId={number}", "TimeLimit=30")
    job = slurm.wait(number)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), log.read_text()
    finished = summary_of(run)
    assert (finished["status"], finished["env_steps"]) == ("finished", 20480)
    assert finished["replay_restored"] >= stopped["env_steps"] / 2 > 0
    assert finished["weights_sha256"][0] == finished["weights_sha256"][1]


def test_template_joins_two_groups_of_hosts_of_which_the_second_only_acts(slurm, folder):
    run = folder / "run"
    log = folder / "job.log"
    groups = ["--ntasks-per-node=1", "--cpus-per-task=2", ":", "--ntasks-per-node=2", "--cpus-per-task=1"]
    template = [ROOT / "scripts/slurm.sbatch", run, "cartpole", *QUICK, "cluster.learners=1"]
    number = slurm.call("sbatch", "--parsable", f"--output={log}", *groups, *template)
    job = slurm.wait(f"{number}+0")  # the first group, which runs the script
    assert (job["JobState"], job["ExitCode"]) == ("COMPLETED", "0:0"), log.read_text()
    summary = summary_of(run)
    assert (summary["status"], summary["world_size"], summary["learners"]) == ("finished", 3, 1)
    assert re.findall(r"rank \d on (\w+): .* acts in", log.read_text()) == ["beta", "beta"]
    assert "max_seconds: " in (run / "config.yaml").read_text()


def test_srun_without_a_process_manager_is_refused(slurm, folder):
    command = ["srun", "--mpi=none", "-n", 2, "hvd-rl", "train", "cartpole", "--run", folder / "run"]
    with slurm.start(*command) as job:
        assert job.finish().status == 2
    assert "srun --mpi=pmix" in job.err
    assert not (folder / "run").exists()
