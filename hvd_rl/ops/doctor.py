"""Runs `hvd-rl doctor`'s checks on a whole job: those of each rank's host, and those that take all ranks."""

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
from hvd_rl.cluster.devices import Placement, claim_for_training
from hvd_rl.cluster.horovod.version import horovod_problem
from hvd_rl.cluster.host import cores_per_rank
from hvd_rl.cluster.launcher import detect_launcher, environment_without_launcher
from hvd_rl.errors import InputError, JobError
from hvd_rl.ops import host_checks
from hvd_rl.ops.host_checks import Finding


class Checkup(NamedTuple):
    """All that the checks have found."""

    rank: int  # of this process
    hosts: list[str]  # by rank
    findings: dict[Finding, list[int]]  # each with the ranks that it holds for
    allreduce: Measurement | None

    @property
    def passed(self) -> bool:
        return all(finding.verdict != "failed" for finding in self.findings)


def check_job(run: Path, replicas: int = 1) -> Checkup:
    """Runs every check. Under a launcher all ranks call this, and all get the same findings."""
    launcher = detect_launcher()
    if launcher and launcher.tasks > 1 and replicas > 1:
        raise InputError(f"--replicas: replicas share one process. Run doctor without {launcher.name}.")
    ranks = Ranks(launcher)
    threads = cores_per_rank(ranks.local_size)
    placement = claim_for_training(ranks.size, ranks.local_rank, replicas, threads, deterministic=True)
    findings = _check_every_host(ranks, placement, run, replicas)

    joint_findings = []
    if sum(finding.check == "versions" for finding in findings) > 1:
        cure = "Install the same versions on every host, or share one virtualenv or image."
        joint_findings.append(Finding("agreement", "the ranks have different versions", "failed", cure))
    if ranks.size > 1:
        joint_findings.append(_check_sharing(ranks, run))

    device_faults = [
        finding.text for finding in findings if finding.check == "device" and finding.verdict == "failed"
    ]
    # A device that only gives a wrong result still runs, so the remaining checks can use it.
    devices_run = all(fault.endswith(host_checks.WRONG_RESULT) for fault in device_faults)
    measurement = None
    if devices_run and replicas == 1 and (ranks.size > 1 or not horovod_problem()):
        finding, measurement = _check_allreduce(ranks, placement)
        joint_findings.append(finding)
    if devices_run:
        # This imports TensorFlow, which is now set up.
        from hvd_rl.ops.training_check import check_training

        joint_findings.append(check_training(ranks, placement, replicas, judge_result=not device_faults))

    for finding in joint_findings:
        findings[finding] = list(range(ranks.size))
    return Checkup(ranks.rank, ranks.gather(socket.gethostname()), findings, measurement)


def _check_every_host(
    ranks: Ranks, placement: Placement, run: Path, replicas: int
) -> dict[Finding, list[int]]:
    """Returns the distinct findings of all ranks, check by check, each with the ranks that it holds for."""
    local_findings = [
        host_checks.versions(),
        host_checks.horovod(),
        host_checks.device(placement),
        host_checks.cores(ranks.local_size),
        host_checks.memory(ranks.local_size),
        host_checks.shared_memory(ranks.local_size * replicas),
        host_checks.run_folder(run),
    ]
    findings: dict[Finding, list[int]] = {}
    for one_check_by_rank in zip(*ranks.gather(local_findings), strict=True):
        for rank, fields in enumerate(one_check_by_rank):
            findings.setdefault(Finding(*fields), []).append(rank)
    return findings


def _check_sharing(ranks: Ranks, run: Path) -> Finding:
    """Checks whether all ranks see a file that rank 0 creates where the run folder would be."""
    probe_id = ranks.gather(uuid.uuid4().hex)[0]
    probe = host_checks.nearest_existing(run) / f".hvd-rl-doctor-{probe_id}"
    with contextlib.ExitStack() as cleanup:
        if ranks.rank == 0:
            with contextlib.suppress(OSError):  # the run folder's check reports this
                probe.touch()
                cleanup.callback(probe.unlink)
        ranks.gather(None)  # waits for rank 0
        is_visible = False
        with contextlib.suppress(OSError):
            is_visible = probe.exists()
        is_shared = all(ranks.gather(is_visible))
    if is_shared:
        return Finding("sharing", "all ranks see the same run folder")
    cure = "Training works, but replay only comes back on the hosts that saved it. A shared file system is better."
    return Finding("sharing", "the ranks do not all see the same run folder", "warning", cure)


def _check_allreduce(ranks: Ranks, placement: Placement) -> tuple[Finding, Measurement | None]:
    """Measures an allreduce on the job's ranks or, without a launcher, on two ranks that it starts itself."""
    try:
        measurement = measure_allreduce(ranks, placement) if ranks.size > 1 else _measure_two_local_ranks()
    except JobError as error:
        if error.only_on_this_rank:
            raise
        text, _, cure = str(error).partition("\n")
        return Finding("allreduce", text, "failed", cure), None
    return _describe_allreduce(measurement), measurement


def _measure_two_local_ranks() -> Measurement:
    job = subprocess.run(
        ON_TWO_LOCAL_RANKS,
        env=environment_without_launcher(),
        capture_output=True,
        text=True,
        errors="replace",
    )
    printed = re.search(r"^\[0\]<stdout>:(?P<json>\[\d.*)$", job.stdout, re.MULTILINE)
    if job.returncode == 0 and printed:
        return Measurement(*json.loads(printed["json"]))
    raise JobError(_cause_of_failure(job.stderr))


def _cause_of_failure(stderr: str) -> str:
    """Returns the first rank's error in horovodrun's output, where each line begins with its rank's label."""
    first_error = re.search(r"^(?P<label>\[\d\]<stderr>:)error: ", stderr, re.MULTILINE)
    if first_error:
        label = first_error["label"]
        lines = stderr[first_error.start() :].splitlines()
        message = "\n".join(line.removeprefix(label) for line in lines if line.startswith(label))
        return message.removeprefix("error: ")
    lines = stderr.strip().splitlines()
    last_line = lines[-1] if lines else ""
    return f"two ranks did not run on this host: {last_line}\nRun: hvd-rl install-horovod --rebuild"


def _describe_allreduce(measurement: Measurement) -> Finding:
    way, _, obstacle = measurement.way.partition(", because ")
    text = (
        f"correct on {measurement.ranks} ranks, {way}: latency {measurement.latency_seconds * 1e3:,.3f} ms, "
        f"bandwidth {measurement.bytes_per_second / 1e6:,.0f} MB/s"
    )
    if obstacle:
        return Finding("allreduce", text, "warning", f"The quickest way is not used, because {obstacle}")
    return Finding("allreduce", text)
