"""Builds and runs the Dockerfile's targets for CPUs without a Docker engine or an image registry."""

import contextlib
import json
import os
import shutil
import signal

import pytest

from hvd_rl.config.cache_folder import cache_folder
from tests.cluster.programs import call, require
from tests.support.jobs import QUICK, ROOT, Job, metrics_of, summary_of, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def buildah(folder, monkeypatch):
    require("buildah", "debootstrap", root=True)
    scratch = cache_folder() / "tests" / "buildah"  # holds the Dockerfile's cache mount between runs
    scratch.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    monkeypatch.setenv("TMPDIR", str(scratch))
    driver = os.environ.get("STORAGE_DRIVER", "vfs")  # works anywhere; overlay is much quicker
    return ["--storage-driver", driver, "--root", folder / "images", "--runroot", folder / "state"]


def make_base(buildah, name):
    """Makes the image of a minimal Debian that reaches package indexes the way this host does."""
    system = cache_folder() / "tests" / "bookworm"
    if not system.exists():
        partial = system.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        call("debootstrap", "--variant=minbase", "bookworm", partial, seconds=1800)
        partial.rename(system)
    container = call("buildah", *buildah, "from", "scratch")
    call("buildah", *buildah, "copy", container, system, "/", seconds=600)
    settings = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    settings |= {name: os.environ[name] for name in ("PIP_INDEX_URL",) if name in os.environ}
    if certificates := os.environ.get("PIP_CERT"):
        settings["PIP_CERT"] = "/etc/host-certificates.pem"
        call("buildah", *buildah, "copy", container, certificates, settings["PIP_CERT"])
    call(
        "buildah", *buildah, "config", *(f"--env={key}={value}" for key, value in settings.items()), container
    )
    call("buildah", *buildah, "commit", "--rm", container, name, seconds=600)


def build(buildah, target):
    """Builds a target of the Dockerfile, and returns the image's configuration."""
    make_base(buildah, "base")
    options = [f"--build-arg={name}=localhost/base" for name in ("CPU_BASE", "GPU_BUILD_BASE")]
    options += ["--build-arg=DEVICE=cpu", f"--target={target}", f"--tag={target}"]
    call("buildah", *buildah, "build", "--pull-never", *options, ROOT, seconds=7200)
    return json.loads(call("buildah", *buildah, "inspect", "--type=image", target))["OCIv1"]["config"]


def has_learnt_a_while(run):
    with contextlib.suppress(OSError, ValueError):  # no file yet, or half a line
        return any(line["updates"] > 100 for line in metrics_of(run))


def test_cpu_image_trains_the_demo_as_its_user_and_resumes_from_its_volume(buildah, folder):
    image = build(buildah, "cpu")
    (mount_point,) = image["Volumes"]
    volume = folder / "volume"
    demo = volume / "demo"
    volume.mkdir()
    os.chown(volume, 1000, 1000)  # as Docker does for a new named volume

    def new_container():
        container = call("buildah", *buildah, "from", "--pull-never", "cpu", seconds=900)
        return [*buildah, "run", "-v", f"{volume}:{mount_point}", container, "--"]

    default = [*image["Entrypoint"], *image["Cmd"]]
    container = new_container()
    compilers = "for name in cc c++ gcc g++ make cmake; do command -v $name; done; true"
    assert call("buildah", *container, "sh", "-c", compilers) == ""
    with Job(*container, *default, program=shutil.which("buildah")) as job:
        # Not sooner: on a busy machine the first updates compile for longer than a stop may take.
        wait_for(lambda: job.process.poll() is not None or has_learnt_a_while(demo), 900)
        assert job.process.poll() is None, job.finish().err
        (init,) = [child for child in job.processes()[0].children(recursive=True) if child.name() == "tini"]
        assert {process.uids().real for process in [init, *init.children(recursive=True)]} == {1000}
        init.send_signal(signal.SIGTERM)  # what `docker stop` does
        assert job.finish().status == 75
    assert "stopped by SIGTERM" in job.err
    stopped = summary_of(demo)
    assert (stopped["status"], stopped["world_size"]) == ("stopped", 2)

    call("buildah", *new_container(), *default, seconds=1800)
    finished = summary_of(demo)
    assert finished["status"] == "finished"
    assert finished["resumed_from_updates"] == stopped["updates"] > 0
    assert finished["replay_restored"] > 0
    assert len(finished["weights_sha256"]) == 2
    assert len(set(finished["weights_sha256"])) == 1
    assert finished["eval_return"] > 200  # a random policy scores about 22


def test_sagemaker_image_trains_on_two_ranks_under_the_real_toolkit(buildah, hosts, folder):
    image = build(buildah, "sagemaker")
    host = hosts[0]
    base = folder / "ml"
    container = call("buildah", *buildah, "from", "--pull-never", "sagemaker", seconds=900)
    mounts = []
    for name in ("input", "model", "output", "checkpoints"):
        (base / name).mkdir(parents=True)
        mounts += ["-v", f"{base / name}:/opt/ml/{name}"]
    group = {"instance_group_name": "homogeneousCluster", "instance_type": "local", "hosts": ["alpha"]}
    resources = {"current_host": "alpha", "hosts": ["alpha"], "network_interface_name": "eth0"}
    resources |= {"current_instance_group": "homogeneousCluster", "instance_groups": [group]}
    values = {"config": "cartpole", **dict(word.split("=") for word in QUICK)}
    values |= {"sagemaker_mpi_enabled": "true", "sagemaker_mpi_num_of_processes_per_host": "2"}

    def train(**more):
        files = {"resourceconfig": resources, "inputdataconfig": {}, "hyperparameters": values | more}
        (base / "input/config").mkdir(exist_ok=True)
        for name, data in files.items():
            (base / f"input/config/{name}.json").write_text(json.dumps(data))
        command = [*buildah, "run", "--no-hosts", "-v", "/etc/hosts:/etc/hosts:ro", *mounts, container, "--"]
        with host.start("buildah", *command, *image["Entrypoint"], "train") as job:
            return job.finish(900)

    job = train()
    assert job.status == 0, job.out[-3000:] + job.err[-3000:]
    assert "-m mpi4py train.py" in job.out + job.err
    assert (summary_of(base / "model")["status"], summary_of(base / "model")["world_size"]) == ("finished", 2)
    assert train(seed="many").status != 0
    assert (base / "output/failure").read_text().startswith("command line: seed: should be a valid integer")
