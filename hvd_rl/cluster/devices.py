"""Gives a rank its GPU and its threads. Must run before TensorFlow's first operation."""

import contextlib
import os
import socket
from typing import NamedTuple

from hvd_rl.cluster.tensorflow_import import import_tensorflow


class Placement(NamedTuple):
    device: str  # as TensorFlow names it within this rank
    description: str
    threads: int
    gpu: str | None = None  # equal for ranks that share one

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.device


def gpu_for_rank(local_rank: int, visible: int) -> int | None:
    """Slurm may show each task only its own GPU, and ranks may outnumber GPUs: both wrap around."""
    return local_rank % visible if visible else None


def claim_device(local_rank: int, threads: int) -> Placement:
    tf = import_tensorflow()
    gpus = tf.config.list_physical_devices("GPU")
    index = gpu_for_rank(local_rank, len(gpus))
    # A program that has already used TensorFlow keeps the devices and threads that it has.
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        # One thread each for the learner's loop, the acting policy and the input pipeline.
        tf.config.threading.set_inter_op_parallelism_threads(3)
        if index is not None:
            tf.config.set_visible_devices(gpus[index], "GPU")
            tf.config.experimental.set_memory_growth(gpus[index], True)
    threads = tf.config.threading.get_intra_op_parallelism_threads() or threads
    visible = tf.config.get_visible_devices("GPU")
    if not visible:
        return Placement("/CPU:0", "CPU", threads)
    index = gpus.index(visible[0])
    tf.config.experimental.enable_op_determinism()  # cuDNN's fastest kernels do not repeat their bits
    name = tf.config.experimental.get_device_details(gpus[index]).get("device_name", "unknown")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    on_host = (listed[index].strip() if index < len(listed) else "") or str(index)
    return Placement("/GPU:0", f"GPU {on_host} ({name})", threads, f"{socket.gethostname()}:{on_host}")
