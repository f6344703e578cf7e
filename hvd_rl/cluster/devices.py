"""Gives a process its devices and its threads.

TensorFlow fixes both at its first operation, and raises RuntimeError on any later change. The functions here then
leave things as they are, so a program that has already used TensorFlow keeps the devices and threads that it has.
"""

import contextlib
import os
import socket
import sys
import threading
from typing import NamedTuple

from hvd_rl.cluster.cuda import INSTALL_CUDA, host_offers_a_gpu
from hvd_rl.cluster.host import usable_cores
from hvd_rl.cluster.tensorflow_import import tf

UNUSED_GPU = "NVIDIA's driver is here, but TensorFlow sees no GPU"
UNUSED_GPU_CURE = (
    f"If nvidia-smi lists a GPU, run {INSTALL_CUDA}. Under Slurm, ask for --gpus-per-node. "
    "TF_CPP_MIN_LOG_LEVEL=0 shows what TensorFlow misses."
)
_process_is_ours = threading.Event()  # set if no user's program shares this process
_ACTING_CPU = "/CPU:1"


class Placement(NamedTuple):
    """Where a rank computes."""

    device: str  # as TensorFlow names it within this rank
    description: str
    threads: int  # for the arithmetic within one operation
    gpu: str | None = None  # as `HOST:NUMBER`, which is equal for ranks that share one
    ordinal: int = 0  # of the GPU, among those that the driver shows this process
    replicas: tuple[str, ...] = ()  # the devices that tf.distribute drives, if it drives any

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.device

    @property
    def on_tpu(self) -> bool:
        """Whether the updates run on a TPU. All else then stays on `device`, the CPU."""
        return any("TPU" in device for device in self.replicas)


def gpu_for_rank(local_rank: int, visible: int) -> int | None:
    """Returns the index of a rank's GPU among the visible ones, or None if there is none.

    The index wraps around, because Slurm may show each task only its own GPU, and ranks may outnumber GPUs.
    """
    return local_rank % visible if visible else None


def claim_device(
    local_rank: int | None, threads: int = 0, *, deterministic: bool = False, count: int = 1
) -> Placement:
    """Takes up to `count` GPUs, and returns the first of them, or else the CPU.

    With None as `local_rank` it takes no GPU. With 0 as `threads` it leaves TensorFlow's threads as they are.
    """
    if local_rank is None and "tensorflow" not in sys.modules:
        os.environ["CUDA_VISIBLE_DEVICES"] = (
            ""  # also hides them from libraries that open sessions of their own
        )
    gpu_count = _restrict_gpus(local_rank, count)
    if threads:
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            # One thread each for the acting policy, the input pipeline and every replica; and two for a GPU's uploads.
            tf.config.threading.set_inter_op_parallelism_threads(2 + count + 2 * gpu_count)
    visible_gpus = tf.config.get_visible_devices("GPU")
    if not visible_gpus:
        return Placement("/CPU:0", "CPU", arithmetic_threads())
    if deterministic:
        tf.config.experimental.enable_op_determinism()
    return _placement_on(visible_gpus[0])


def _restrict_gpus(local_rank: int | None, count: int) -> int:
    """Hides all GPUs but this rank's, whose memory is then taken as it is needed. Returns how many it chose."""
    offered = tf.config.get_visible_devices("GPU")
    first = None if local_rank is None else gpu_for_rank(local_rank, len(offered))
    chosen = [] if first is None else offered[first : first + count]
    with contextlib.suppress(RuntimeError, ValueError):
        tf.config.set_visible_devices(chosen, "GPU")
        for gpu in chosen:
            tf.config.experimental.set_memory_growth(gpu, True)
    return len(chosen)


def _placement_on(gpu: "tf.config.PhysicalDevice") -> Placement:
    ordinal = tf.config.list_physical_devices("GPU").index(gpu)
    model = tf.config.experimental.get_device_details(gpu).get("device_name", "unknown")
    number = _gpu_number_on_host(ordinal)
    return Placement(
        device="/GPU:0",
        description=f"GPU {number} ({model})",
        threads=arithmetic_threads(),
        gpu=f"{socket.gethostname()}:{number}",
        ordinal=ordinal,
    )


def _gpu_number_on_host(ordinal: int) -> str:
    """Returns what the host calls a GPU. The driver renumbers those that CUDA_VISIBLE_DEVICES lists from 0."""
    listed = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if ordinal < len(listed) and listed[ordinal]:
        return listed[ordinal]
    return str(ordinal)


def claim_replicas(count: int, threads: int = 0, *, deterministic: bool = False) -> Placement:
    """Takes up to `count` devices for a job's only process: a TPU's cores, or else GPUs, or else logical CPUs."""
    placement = claim_device(0, threads, deterministic=deterministic, count=count)
    if tpu_cores := tf.config.list_physical_devices("TPU"):
        kind = "TPU"
        available = len(tpu_cores)
    elif count == 1:
        return placement
    elif placement.on_gpu:
        kind = "GPU"
        available = len(tf.config.get_visible_devices("GPU"))
    else:
        with contextlib.suppress(RuntimeError):
            _split_cpu(count)
        kind = "CPU"
        available = _logical_cpus()
    return placement._replace(replicas=tuple(f"/{kind}:{index}" for index in range(min(count, available))))


def claim_for_training(
    ranks: int,
    local_rank: int,
    replicas: int,
    threads: int,
    *,
    deterministic: bool,
    takes_turns: bool = False,
) -> Placement:
    """Takes a training rank's devices: one for each of several ranks, and those of its replicas for a lone rank.

    A rank on the CPU that `takes_turns` at acting and learning needs no threads to overlap them.
    """
    if ranks == 1:
        placement = claim_replicas(replicas, threads, deterministic=deterministic)
    else:
        placement = claim_device(local_rank, threads, deterministic=deterministic)
    if placement.on_gpu or placement.replicas:
        return placement
    if takes_turns:
        _run_one_op_at_a_time()
    elif placement.threads == 1 or _process_is_ours.is_set():  # `limit_threads` may yet leave it with one
        _add_acting_cpu()
    return placement


def _run_one_op_at_a_time() -> None:
    """Keeps ops that share one core from evicting each other's data. A user's process keeps its threads."""
    if _process_is_ours.is_set():
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_inter_op_parallelism_threads(1)


def _physical_cpu() -> "tf.config.PhysicalDevice":
    return tf.config.list_physical_devices("CPU")[0]


def _split_cpu(count: int) -> None:
    """Makes `count` logical devices of the CPU."""
    logical_devices = [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
    tf.config.set_logical_device_configuration(_physical_cpu(), logical_devices)


def _logical_cpus() -> int:
    logical_devices = tf.config.get_logical_device_configuration(_physical_cpu())
    return len(logical_devices) if logical_devices else 1


def _add_acting_cpu() -> None:
    """Gives TensorFlow a second logical CPU with threads of its own, unless it is too late for that."""
    if tf.config.get_logical_device_configuration(_physical_cpu()) is None:
        with contextlib.suppress(RuntimeError):
            _split_cpu(2)
            os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"  # or all logical CPUs would share one pool


def acting_cpu() -> str:
    """Returns the CPU device on which the policy can run while the learner does.

    XLA occupies a thread of its device's pool for a whole chunk of updates. If that is the only thread, a policy
    on the same device would wait for the chunk to end.
    """
    return _ACTING_CPU if _logical_cpus() > 1 and arithmetic_threads() == 1 else "/CPU:0"


def allow_fewer_threads() -> None:
    """Declares that no user's program shares this process, so its threads may be cut down to what the job needs.

    That is not allowed otherwise, because TensorFlow keeps its threads for good and the program may need them later.
    """
    _process_is_ours.set()


def limit_threads(most: int) -> None:
    """Lowers the arithmetic threads, if that is allowed and TensorFlow has not yet run an operation."""
    if _process_is_ours.is_set() and most < arithmetic_threads():
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(most)


def arithmetic_threads() -> int:
    """Returns how many threads TensorFlow may use within one operation."""
    return tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()


def physical_gpus() -> int:
    """Returns how many GPUs TensorFlow could use, whichever this process has claimed."""
    return len(tf.config.list_physical_devices("GPU"))


def misses_a_gpu() -> bool:
    """Returns whether the host has a GPU although TensorFlow sees none."""
    return not physical_gpus() and host_offers_a_gpu()


def ops_are_deterministic() -> bool:
    """Returns whether TensorFlow's op determinism is on.

    There is no public way to ask, but `tf.timestamp` refuses to run while it is.
    """
    try:
        tf.timestamp()
    except tf.errors.FailedPreconditionError:
        return True
    return False


def picks_kernels_by_timing(placement: Placement) -> bool:
    """Returns whether this device may round the same computation otherwise than another one of its kind."""
    return placement.on_gpu and not ops_are_deterministic()


def gpu_capability() -> tuple[int, int] | None:
    """Returns the compute capability of this process's first GPU, if it has one."""
    gpus = tf.config.get_visible_devices("GPU")
    return tf.config.experimental.get_device_details(gpus[0]).get("compute_capability") if gpus else None
