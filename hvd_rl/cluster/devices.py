"""Gives a process its devices and its threads. Must run before TensorFlow's first operation."""

import contextlib
import os
import socket
import sys
import threading
from typing import NamedTuple

from hvd_rl.cluster.cuda import INSTALL_CUDA, host_offers_a_gpu
from hvd_rl.cluster.host import usable_cores
from hvd_rl.cluster.tensorflow_import import import_tensorflow

UNUSED_GPU = "NVIDIA's driver is here, but TensorFlow sees no GPU"
UNUSED_GPU_CURE = (
    f"If nvidia-smi lists a GPU, run {INSTALL_CUDA}. Under Slurm, ask for --gpus-per-node. "
    "TF_CPP_MIN_LOG_LEVEL=0 shows what TensorFlow misses."
)
_own_process = threading.Event()
_ACTING_CPU = "/CPU:1"


class Placement(NamedTuple):
    device: str  # as TensorFlow names it within this rank
    description: str
    threads: int
    gpu: str | None = None  # equal for ranks that share one
    ordinal: int = 0  # of the GPU, among those that the driver shows this process
    replicas: tuple[str, ...] = ()  # the devices that tf.distribute drives, if it drives any

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.device

    @property
    def on_tpu(self) -> bool:
        """Only the updates are. All else stays on `device`, the CPU."""
        return any("TPU" in device for device in self.replicas)


def gpu_for_rank(local_rank: int, visible: int) -> int | None:
    """Slurm may show each task only its own GPU, and ranks may outnumber GPUs: both wrap around."""
    return local_rank % visible if visible else None


def claim_device(
    local_rank: int | None, threads: int = 0, *, deterministic: bool = False, count: int = 1
) -> Placement:
    """The first of up to `count` GPUs, whose memory is taken as it is needed; none if `local_rank` is None.

    0 threads leaves them alone.
    """
    if local_rank is None and "tensorflow" not in sys.modules:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # also from libraries that open sessions of their own
    tf = import_tensorflow()
    gpus, offered = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    place = None if local_rank is None else gpu_for_rank(local_rank, len(offered))
    chosen = [] if place is None else offered[place : place + count]
    # A program that has already used or set up TensorFlow keeps the devices and threads that it has.
    with contextlib.suppress(RuntimeError, ValueError):
        tf.config.set_visible_devices(chosen, "GPU")
        for gpu in chosen:
            tf.config.experimental.set_memory_growth(gpu, True)
    with contextlib.suppress(RuntimeError):
        if threads:
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            # One thread each for the acting policy, the input pipeline and every replica; and for uploads.
            tf.config.threading.set_inter_op_parallelism_threads(2 + count + 2 * len(chosen))
    threads = arithmetic_threads()
    visible = tf.config.get_visible_devices("GPU")
    if not visible:
        return Placement("/CPU:0", "CPU", threads)
    index = gpus.index(visible[0])
    if deterministic:
        tf.config.experimental.enable_op_determinism()
    name = tf.config.experimental.get_device_details(gpus[index]).get("device_name", "unknown")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    on_host = (listed[index].strip() if index < len(listed) else "") or str(index)
    return Placement("/GPU:0", f"GPU {on_host} ({name})", threads, f"{socket.gethostname()}:{on_host}", index)


def claim_replicas(count: int, threads: int = 0, *, deterministic: bool = False) -> Placement:
    """For a job's only process: up to `count` of a TPU's cores, else of the GPUs, else of logical CPUs."""
    tf = import_tensorflow()
    placement = claim_device(0, threads, deterministic=deterministic, count=count)
    if cores := tf.config.list_physical_devices("TPU"):
        kind, found = "TPU", len(cores)
    elif count == 1:
        return placement
    elif placement.on_gpu:
        kind, found = "GPU", len(tf.config.get_visible_devices("GPU"))
    else:
        cpu = tf.config.list_physical_devices("CPU")[0]
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
        kind, found = "CPU", _logical_cpus()
    return placement._replace(replicas=tuple(f"/{kind}:{index}" for index in range(min(count, found))))


def claim_for_training(
    ranks: int,
    local_rank: int,
    replicas: int,
    threads: int,
    *,
    deterministic: bool,
    takes_turns: bool = False,
) -> Placement:
    """Each of several ranks takes one device, and a lone one takes those of its replicas.

    A rank that `takes_turns` at acting and learning, if it finds no GPU, needs no threads to overlap them.
    """
    if ranks == 1:
        placement = claim_replicas(replicas, threads, deterministic=deterministic)
    else:
        placement = claim_device(local_rank, threads, deterministic=deterministic)
    if placement.on_gpu or placement.replicas:
        return placement
    if takes_turns:
        _run_one_op_at_a_time()
    elif placement.threads == 1 or _own_process.is_set():  # `limit_threads` may yet leave it with one
        _add_acting_cpu()
    return placement


def _run_one_op_at_a_time() -> None:
    """Ops that share one core would only evict each other's data. A user's process keeps its threads."""
    if _own_process.is_set():
        with contextlib.suppress(RuntimeError):
            import_tensorflow().config.threading.set_inter_op_parallelism_threads(1)


def _logical_cpus() -> int:
    tf = import_tensorflow()
    cpu = tf.config.list_physical_devices("CPU")[0]
    return len(tf.config.get_logical_device_configuration(cpu) or [cpu])


def _add_acting_cpu() -> None:
    """Gives TensorFlow a second logical CPU with threads of its own, unless it is too late for that."""
    tf = import_tensorflow()
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_logical_device_configuration(cpu) is None:
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
            os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"  # or all logical CPUs would share one pool


def acting_cpu() -> str:
    """Returns the CPU device on which the policy can run while the learner does.

    XLA occupies a thread of its device's pool for a whole chunk of updates. If that is the only thread, a policy
    on the same device would wait for the chunk to end.
    """
    return _ACTING_CPU if _logical_cpus() > 1 and arithmetic_threads() == 1 else "/CPU:0"


def allow_fewer_threads() -> None:
    """For a process that is ours alone. TensorFlow keeps its threads for good, and a user's may need them later."""
    _own_process.set()


def limit_threads(most: int) -> None:
    """Lowers the arithmetic threads, if that is allowed and TensorFlow has not yet run an operation."""
    if _own_process.is_set() and most < arithmetic_threads():
        with contextlib.suppress(RuntimeError):
            import_tensorflow().config.threading.set_intra_op_parallelism_threads(most)


def arithmetic_threads() -> int:
    return import_tensorflow().config.threading.get_intra_op_parallelism_threads() or usable_cores()


def physical_gpus() -> int:
    """Those that TensorFlow could use, whichever this process has claimed."""
    return len(import_tensorflow().config.list_physical_devices("GPU"))


def misses_a_gpu() -> bool:
    return not physical_gpus() and host_offers_a_gpu()


def ops_are_deterministic() -> bool:
    """TensorFlow has no public way to ask, but then refuses to tell the time."""
    tf = import_tensorflow()
    try:
        tf.timestamp()
    except tf.errors.FailedPreconditionError:
        return True
    return False
