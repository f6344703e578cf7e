"""The cores and memory that a rank counts on, under affinities, cgroups and Slurm."""

import os
import sys

import pytest

from hvd_rl.cluster import host
from tests.cluster.programs import call


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a host of 192 cores as this process would see it."""

    def set_up(rank_cores=192, parent_cores=192, groups="0::/\n", files=None, **variables):
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda pid: set(range(parent_cores if pid else rank_cores))
        )
        monkeypatch.setattr(host, "_PROCESS_CGROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
        monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
        for name, text in {"cgroup": groups, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_up


def test_real_affinity_limits_the_cores():
    count = "from hvd_rl.cluster.host import *; print(usable_cores(), cores_per_rank(1))"
    assert call("taskset", "-c", min(os.sched_getaffinity(0)), sys.executable, "-c", count) == "1 1"


@pytest.mark.parametrize(
    ("rank_cores", "parent_cores", "ranks", "expected"),
    [(192, 192, 4, 48), (8, 8, 3, 2), (2, 2, 5, 1), (6, 192, 4, 6), (96, 192, 8, 24)],
    ids=["whole host", "restricted job", "more ranks than cores", "bound to cores", "bound to a socket"],
)
def test_ranks_share_the_cores_of_their_affinity(machine, rank_cores, parent_cores, ranks, expected):
    machine(rank_cores, parent_cores)
    assert host.cores_per_rank(ranks) == expected


@pytest.mark.parametrize(
    ("groups", "files", "usable", "for_each_of_two"),
    [
        ("0::/\n", {"cpu.max": "400000 100000"}, 4, 2),
        ("0::/\n", {"cpu.max": "max 100000"}, 192, 96),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1, 1),
        ("0::/job/step\n", {"job/cpu.max": "600000 100000", "job/step/cpu.max": "max 100000"}, 6, 3),
        ("3:cpu,cpuacct:/a\n", {"cpu,cpuacct/a/cpu.cfs_quota_us": "400000"}, 8, 4),
        ("3:cpu,cpuacct:/a\n", {"cpu,cpuacct/a/cpu.cfs_quota_us": "-1"}, 192, 96),
    ],
    ids=["v2", "v2 unlimited", "half a core", "an ancestor's limit", "v1", "v1 unlimited"],
)
def test_a_cgroup_quota_limits_the_cores(machine, groups, files, usable, for_each_of_two):
    machine(groups=groups, files=files | {"cpu,cpuacct/a/cpu.cfs_period_us": "50000"})
    assert (host.usable_cores(), host.cores_per_rank(2)) == (usable, for_each_of_two)


def test_a_slurm_task_is_one_rank_unless_horovodrun_runs_inside_it(machine):
    machine(SLURM_CPUS_PER_TASK="24(x2)")
    assert host.cores_per_rank(2) == 24
    machine(SLURM_CPUS_PER_TASK="24", HOROVOD_RANK="0")
    assert host.cores_per_rank(2) == 12


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/\n", {"memory.max": "300", "memory.stat": "anon 100\nfile 150\n"}),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": "300", "memory/memory.stat": "total_rss 100\n"}),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_is_the_cgroup_limit_less_what_cannot_be_reclaimed(machine, groups, files):
    machine(groups=groups, files=files)
    assert host.free_memory_bytes() == 200
