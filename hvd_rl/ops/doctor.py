"""`hvd-rl doctor`'s round of a whole job: every rank's findings, and those that take all ranks."""

import contextlib
import json
import re
import socket
import subprocess
import uuid
from pathlib import Path
from typing import NamedTuple

from hvd_rl.cluster.allreduce_check import ON_TWO_LOCAL_RANKS, Measurement, measure_allreduce
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_for_training
from hvd_rl.cluster.horovod.version import horovod_problem
from hvd_rl.cluster.host import cores_per_rank
from hvd_rl.cluster.launcher import detect_launcher, environment_without_launcher
from hvd_rl.errors import InputError, JobError
from hvd_rl.ops import host_checks
from hvd_rl.ops.host_checks import Finding


class Checkup(NamedTuple):
    rank: int
    hosts: list[str]  # by rank
    findings: dict[Finding, list[int]]  # with the ranks that each holds for
    allreduce: Measurement | None

    @property
    def passed(self) -> bool:
        return all(finding.verdict != "failed" for finding in self.findings)


def check_job(run: Path, replicas: int = 1) -> Checkup:
    """Under a launcher all ranks call this, and all get the same findings."""
    launcher = detect_launcher()
    if launcher and launcher.tasks > 1 and replicas > 1:
        raise InputError(f"--replicas: replicas share one process. Run doctor without {launcher.name}.")
    ranks = Ranks(launcher)
    local = ranks.local_size
    placement = claim_for_training(
        ranks.size, ranks.local_rank, replicas, cores_per_rank(local), deterministic=True
    )
    own = [
        *(
            host_checks.versions(),
            host_checks.horovod(),
            host_checks.device(placement),
            host_checks.cores(local),
        ),
        *(
            host_checks.memory(local),
            host_checks.shared_memory(local * replicas),
            host_checks.run_folder(run),
        ),
    ]
    findings: dict[Finding, list[int]] = {}
    for answers in zip(*ranks.gather(own), strict=True):
        for rank, answer in enumerate(answers):
            findings.setdefault(Finding(*answer), []).append(rank)
    joint, measurement = [], None
    if sum(finding.check == "versions" for finding in findings) > 1:
        cure = "Install the same versions on every host, or share one virtualenv or image."
        joint.append(Finding("agreement", "the ranks have different versions", "failed", cure))
    if ranks.size > 1:
        joint.append(_sharing(ranks, run))
    faults = [
        finding.text for finding in findings if finding.check == "device" and finding.verdict == "failed"
    ]
    devices_run = all(text.endswith(host_checks.WRONG_RESULT) for text in faults)
    if devices_run and replicas == 1 and (ranks.size > 1 or not horovod_problem()):
        try:
            measurement = (
                measure_allreduce(ranks, placement) if ranks.size > 1 else _measure_two_local_ranks()
            )
            joint.append(_describe(measurement))
        except JobError as error:
            if error.alone:
                raise
            text, _, cure = str(error).partition("\n")
            joint.append(Finding("allreduce", text, "failed", cure))
    if devices_run:
        from hvd_rl.ops.training_check import (
            check_training,
        )  # imports TensorFlow, which is now set up

        joint.append(check_training(ranks, placement, replicas, judge_result=not faults))
    findings |= {finding: list(range(ranks.size)) for finding in joint}
    return Checkup(ranks.rank, ranks.gather(socket.gethostname()), findings, measurement)


def _sharing(ranks: Ranks, run: Path) -> Finding:
    mark = host_checks.nearest_existing(run) / f".hvd-rl-doctor-{ranks.gather(uuid.uuid4().hex)[0]}"
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # the run folder's own check reports this
            if ranks.rank == 0:
                mark.touch()
                held.callback(mark.unlink)
        ranks.gather(None)
        seen = False
        with contextlib.suppress(OSError):
            seen = mark.exists()
        shared = all(ranks.gather(seen))
    if shared:
        return Finding("sharing", "all ranks see the same run folder")
    cure = "Training works, but replay only comes back on the hosts that saved it. A shared file system is better."
    return Finding("sharing", "the ranks do not all see the same run folder", "warning", cure)


def _measure_two_local_ranks() -> Measurement:
    done = subprocess.run(
        ON_TWO_LOCAL_RANKS,
        env=environment_without_launcher(),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode == 0 and (
        printed := re.search(r"^\[0\]<stdout>:(\[\d.*)$", done.stdout, re.MULTILINE)
    ):
        return Measurement(*json.loads(printed[1]))
    if told := re.search(r"^(\[\d\]<stderr>:)error: ", done.stderr, re.MULTILINE):
        lines = [line for line in done.stderr[told.start() :].splitlines() if line.startswith(told[1])]
        raise JobError("\n".join(line.removeprefix(told[1]) for line in lines).removeprefix("error: "))
    last = "".join(done.stderr.strip().splitlines()[-1:])
    raise JobError(f"two ranks did not run on this host: {last}\nRun: hvd-rl install-horovod --rebuild")


def _describe(measurement: Measurement) -> Finding:
    way, _, obstacle = measurement.way.partition(", because ")
    text = (
        f"correct on {measurement.ranks} ranks, {way}: latency {measurement.latency_seconds * 1e3:,.3f} ms, "
        f"bandwidth {measurement.bytes_per_second / 1e6:,.0f} MB/s"
    )
    if obstacle:
        return Finding("allreduce", text, "warning", f"The quickest way is not used, because {obstacle}")
    return Finding("allreduce", text)
