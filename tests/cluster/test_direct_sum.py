"""The direct sum on real ranks, and the path that a job takes without it."""

import os
import shutil
import subprocess
import time

import pytest

from tests.programs.direct_sums import COUNTS
from tests.support.jobs import BIN, QUICK, run, run_script, summary_of, train_each
from tests.support.marks import slow


@pytest.mark.parametrize(
    ("hosts", "description"),
    [
        ("aa", "direct sum in shared memory"),
        slow("aba", "direct sum in shared memory, and over Gloo between 2 hosts"),
        slow("aaa", "direct sum in shared memory"),
        slow("aaaaa", "direct sum in shared memory"),
        slow("ab", "direct sum over Gloo between 2 hosts"),
        slow("abc", "direct sum over Gloo between 3 hosts"),
    ],
)
def test_every_rank_gets_the_same_exact_sum(hosts, description):
    size = len(hosts)
    ranks = run_script("direct_sums.py", hosts, ranks=len(hosts), seconds=180)
    for rank in ranks:
        assert rank["description"] == description
        assert rank["sums"] == ranks[0]["sums"]
        assert all(result["near"] for result in rank["sums"].values())
        assert rank["loops"] == [[1275 * size, 127_500 * size]] * 2  # 1 + 2 + ... + 50
        assert rank["rows"]
        assert rank["lengths"] == [200_000 * other for other in range(size)]
        if size == 2 or len(set(hosts)) == 1:
            assert all(result["in rank order"] for result in rank["sums"].values())
        if len(set(hosts)) == 1:
            assert "are out of step" in rank["out of step"]
        if size == 2:
            digests = {str(count): rank["sums"][f"{count} float32 xla"]["digest"] for count in COUNTS}
            assert rank["gloo"] == ["Gloo in host memory", digests]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_seed_fixes_the_weights_and_on_two_ranks_they_are_those_of_gloo(tmp_path, ranks):
    settings = [*QUICK, "replay.prioritized=true"]
    runs = [
        ("cartpole", settings, tmp_path / "first"),
        ("cartpole", [*settings, "seed=1"], tmp_path / "other"),
    ]
    first, other = (summary["weights_sha256"] for summary in train_each(runs, ranks))
    job = run("train", "cartpole", *settings, "--run", tmp_path / "again", ranks=ranks)
    assert "allreduce: direct sum in shared memory" in job.err
    assert first == [first[0]] * ranks == summary_of(tmp_path / "again")["weights_sha256"] != other
    if ranks == 2:
        job = run(
            "train", "cartpole", *settings, "cluster.direct_sum=false", "--run", tmp_path / "gloo", ranks=2
        )
        assert "allreduce: Gloo in host memory\n" in job.err
        assert summary_of(tmp_path / "gloo")["weights_sha256"] == first


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="mounts a small /dev/shm")
@pytest.mark.parametrize(
    ("size", "told"),
    [
        ("64m", "allreduce: direct sum in shared memory"),  # Docker's default
        ("512k", "has 0.5 MB free, and the direct sum needs 1.0 MB. Free some, or give Docker --shm-size=2g"),
    ],
)
def test_with_too_little_shared_memory_the_job_says_so_and_goes_through_gloo(tmp_path, size, told):
    train = f"{BIN}/horovodrun -np 2 {BIN}/hvd-rl train cartpole $* --run {tmp_path}"
    script = f"mount -t tmpfs -o size={size} none /dev/shm && {train}"
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *QUICK]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert told in done.stderr
    assert ("Gloo in host memory, because /dev/shm" in done.stderr) == (size == "512k")
    assert summary_of(tmp_path)["status"] == "finished"


@pytest.mark.slow
def test_a_rank_that_is_late_by_more_than_the_timeout_is_not_taken_for_lost(tmp_path):
    (tmp_path / "net.py").write_text(
        "import os, time\n\ntime.sleep(12 * int(os.environ['HOROVOD_RANK']))\n\ndef build(x):\n    return x\n"
    )
    late = [f"agent.network={tmp_path}/net.py:build", "cluster.timeout_seconds=6"]
    began = time.monotonic()
    run("train", "cartpole", *QUICK, *late, "--run", tmp_path / "run", ranks=2)
    assert summary_of(tmp_path / "run")["status"] == "finished"
    assert time.monotonic() - began > 12
