"""Horovod with MPI and NCCL. mpirun listens on every address, so it only runs inside the test's own hosts."""

import json
import re

import pytest

from tests.cluster.programs import call, has_cuda_12, require
from tests.support.jobs import QUICK, run, summary_of

pytestmark = pytest.mark.slow
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2]


def test_nccl_flavour_loads_with_every_symbol_bound(flavoured):
    require("readelf")
    if not has_cuda_12():
        pytest.skip("needs CUDA 12's nvcc")
    loaded = "import horovod.tensorflow as hvd; print(hvd.nccl_built() > 0, hvd.cuda_built())"
    assert call(flavoured / "python", "-c", loaded, seconds=300) == "True True"
    (library,) = flavoured.parent.glob("lib/*/site-packages/horovod/tensorflow/mpi_lib*.so")
    dynamic = call("readelf", "--dynamic", library)
    assert "BIND_NOW" in dynamic  # so a missing symbol would have failed the import
    assert re.search(r"NEEDED.*libnccl\.so\.2", dynamic)


def test_every_launcher_trains_the_same_weights(flavoured, hosts, folder):
    launchers = {
        "horovodrun": ["horovodrun", "-np", 2],
        "horovodrun-mpi": ["horovodrun", "--mpi", "-np", 2],
        "mpirun": MPIRUN,
        "mpirun-two-hosts": [*MPIRUN, "-H", "alpha:1,beta:1", "-x", "PATH"],
    }
    weights = []
    for name, launcher in launchers.items():
        train = ["hvd-rl", "train", "cartpole", *QUICK, "cluster.threads=1", "--run", folder / name]
        with hosts[0].start(*launcher, *train, programs=flavoured) as job:
            assert job.finish(600).status == 0, (name, job.out, job.err)
        summary = summary_of(folder / name)
        assert (summary["status"], summary["world_size"]) == ("finished", 2)
        assert ".mpi" in summary["versions"]["horovod"]
        weights += summary["weights_sha256"]
    assert weights == weights[:1] * 8


def test_acting_ranks_under_mpirun_give_the_weights_that_they_do_under_horovodrun(flavoured, hosts, folder):
    launchers = {
        "horovodrun": ["horovodrun", "-np", 3, "-H", "alpha:1,beta:2"],
        "mpirun": [*MPIRUN[:-1], 3, "-H", "alpha:1,beta:2", "-x", "PATH"],
    }
    for learners in (1, 2):
        weights = []
        for name, launcher in launchers.items():
            run = folder / f"{name}-{learners}"
            train = [
                "hvd-rl",
                "train",
                "cartpole",
                *QUICK,
                "cluster.threads=1",
                f"cluster.learners={learners}",
            ]
            with hosts[0].start(*launcher, *train, "--run", run, programs=flavoured) as job:
                assert job.finish(600).status == 0, (name, job.out, job.err)
            weights += summary_of(run)["weights_sha256"]
        assert weights == weights[:1] * 2 * learners


def test_doctor_reduces_with_mpi_under_mpirun(flavoured, hosts):
    with hosts[0].start(*MPIRUN, "hvd-rl", "doctor", "--json", programs=flavoured) as job:
        assert job.finish(600).status == 0, job.err
    report = json.loads(job.out)
    assert report["allreduce"]["ranks"] == 2
    assert report["allreduce"]["way"].startswith(("MPI", "NCCL"))


def test_a_plain_install_keeps_the_flavour_that_is_there(flavoured):
    job = run("install-horovod", program=flavoured / "hvd-rl", env={"PATH": "/usr/bin:/bin"})
    assert "MPI" in job.out
    assert "Installing" not in job.err
