"""The checks that `hvd-rl doctor` makes of one rank's host. Each returns a finding, with a cure if it is bad."""

import fcntl
import os
import platform
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from hvd_rl import __version__
from hvd_rl.cluster import host
from hvd_rl.cluster.cuda import INSTALL_CUDA
from hvd_rl.cluster.devices import (
    UNUSED_GPU,
    UNUSED_GPU_CURE,
    Placement,
    gpu_capability,
    misses_a_gpu,
    physical_gpus,
)
from hvd_rl.cluster.horovod.version import (
    horovod_problem,
    installed_version,
    is_up_to_date,
    tensorflow_version,
    transports,
)
from hvd_rl.cluster.nccl import SHARED_MEMORY_PER_RANK, lacks_shared_memory
from hvd_rl.cluster.tensorflow_import import tf

WRONG_RESULT = "a convolution gave a wrong result"
_OLDEST_GPU_OF_NEW_CUDNN = (7, 5)  # Turing
_GB = 1e9  # also about what a rank needs before any replay, and a run folder before any checkpoint


class Finding(NamedTuple):
    """The result of one check, which is one line of the report."""

    check: str
    text: str
    verdict: Literal["ok", "warning", "failed"] = "ok"
    cure: str = ""


def versions() -> Finding:
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in ("keras", "numpy", "gymnasium"))
    main = f"hvd_rl {__version__}, python {platform.python_version()}, tensorflow {tensorflow_version()}"
    return Finding("versions", f"{main}, {packages}")


def horovod() -> Finding:
    """Checks that Horovod is installed, and built for this TensorFlow and this release."""
    version = installed_version()
    if version is None:
        cure = "One rank trains without it, also with cluster.replicas. For more, run: hvd-rl install-horovod"
        return Finding("horovod", "not installed", "warning", cure)
    if problem := horovod_problem():
        return Finding("horovod", version, "failed", problem)
    if not is_up_to_date():
        cure = (
            "It is not this release's build, so jobs go without the direct sum, and its horovodrun may show your "
            "environment to other users. Run: hvd-rl install-horovod"
        )
        return Finding("horovod", version, "failed", cure)
    return Finding("horovod", f"{version}, with {transports(version)}")


def device(placement: Placement) -> Finding:
    """Checks that no GPU goes unseen, and that the rank's device computes correctly."""
    if misses_a_gpu():
        return Finding("device", f"CPU: {UNUSED_GPU}", "warning", UNUSED_GPU_CURE)
    if fault := _device_fault(placement.device):
        return Finding("device", f"{placement.description}: {fault}", "failed", _device_cure())
    gpus = physical_gpus()
    noun = "GPU" if gpus == 1 else "GPUs"
    return Finding("device", f"{placement.description}; {gpus or 'no'} {noun} visible")


def _device_cure() -> str:
    cure = f"For a GPU, check with nvidia-smi that it is free and has a driver for CUDA 12. Then run {INSTALL_CUDA}"
    capability = gpu_capability()
    if capability and capability < _OLDEST_GPU_OF_NEW_CUDNN:
        return (
            "From 9.11, cuDNN does not support a GPU as old as this. Run: pip install nvidia-cudnn-cu12==9.10.2.21\n"
            + cure
        )
    return cure


def _device_fault(device_name: str) -> str | None:
    """Runs a convolution and a matrix product, without and with XLA, and returns what went wrong.

    On a GPU these need cuDNN, cuBLAS and ptxas, which TensorFlow only looks for on first use.
    """

    def convolve_and_sum(image: "tf.Tensor") -> "tf.Tensor":
        feature_map = tf.nn.conv2d(image, tf.ones([2, 2, 1, 1]), 1, "VALID")
        return tf.reshape(feature_map, [1, 4]) @ tf.ones([4, 1])

    try:
        with tf.device(device_name):
            image = tf.ones([1, 3, 3, 1])
            results = [convolve_and_sum(image), tf.function(convolve_and_sum, jit_compile=True)(image)]
            return None if np.allclose(results, 16) else WRONG_RESULT  # four windows of four ones
    except tf.errors.OpError as error:
        return error.message.strip().splitlines()[-1]


def cores(local_ranks: int) -> Finding:
    """Checks that each of the host's ranks has a core."""
    usable = host.usable_cores()
    if host.core_share(local_ranks) < 1:
        cure = "Ranks will wait for each other's turn on a core. Start fewer on this host, or ask for more cores."
        return Finding("cores", f"{usable} usable for {local_ranks} ranks", "warning", cure)
    return Finding(
        "cores", f"{usable} usable of {os.cpu_count()}, {host.cores_per_rank(local_ranks)} for each rank"
    )


def memory(local_ranks: int) -> Finding:
    """Checks that each of the host's ranks has room to start."""
    free = host.free_memory_bytes()
    text = f"{free / _GB:,.1f} GB free" if free < 10 * _GB else f"{free / _GB:,.0f} GB free"
    if free < local_ranks * _GB:
        cure = "Allow each rank 1 GB, plus its replay. Raise Docker's --memory or Slurm's --mem."
        return Finding("memory", text, "warning", cure)
    return Finding("memory", text)


def shared_memory(local_ranks: int) -> Finding:
    """Checks that /dev/shm has room for the host's ranks, and for two at least."""
    free = host.free_shared_memory_bytes()
    text = f"{free / _GB:,.1f} GB free" if free >= _GB else f"{free // 2**20} MB free"
    if lacks_shared_memory(max(local_ranks, 2), free):
        cure = (
            f"The direct sum needs 0.5 MB for each rank, NCCL {SHARED_MEMORY_PER_RANK // 2**20} MB, "
            "and MPI some too. Give Docker --shm-size=2g."
        )
        return Finding("/dev/shm", text, "warning", cure)
    return Finding("/dev/shm", text)


def nearest_existing(run: Path) -> Path:
    """Returns the run folder, or else its nearest ancestor that exists. Checking there leaves nothing behind."""
    return next(path for path in (run.absolute(), *run.absolute().parents) if os.path.lexists(path))


def run_folder(run: Path) -> Finding:
    """Checks that the run folder can be written and locked, and has room."""
    folder = nearest_existing(run)
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"probe")
            has_locks = _can_lock(file.fileno())
        free = shutil.disk_usage(folder).free
    except OSError as error:
        cure = "Choose another --run folder. In Docker, mount one that the container's user may write to."
        return Finding("run folder", f"{folder}: {error.strerror}", "failed", cure)
    text = f"{run}: writable, {free / _GB:,.0f} GB free"
    if free < _GB:
        cure = "Checkpoints hold the replay. Make room, or choose another --run folder."
        return Finding("run folder", f"{run}: only {free // 2**20} MB free", "warning", cure)
    if not has_locks:
        cure = "Nothing will stop two jobs from writing to one run, so give each its own --run folder."
        return Finding("run folder", f"{text}, no file locks", "warning", cure)
    return Finding("run folder", text)


def _can_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
