"""A mock CUDA driver, on which TensorFlow runs its real GPU placement, kernel dispatch and XLA compiler.

Kernels compute nothing and whatever is read back is zeros. So it shows errors, placement, copies and launches,
and nothing about numbers, a GPU's time or NCCL.
"""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.mock_gpu.build import libraries, package_folder


class Counts(NamedTuple):
    """Of all processes that share one file."""

    launches: int  # kernels, copies on the device, and calls of cuBLAS and cuDNN
    uploads: int
    downloads: int
    bytes_up: int
    bytes_down: int
    bytes_allocated: int
    contexts: int  # one bit for each GPU that has been opened
    spoiled_uploads: int  # whose source changed before they ended

    @classmethod
    def read(cls, file):
        return cls(*np.fromfile(file, np.int64).tolist())


def environment(counts: Path | None = None, *, gpus=4, memory_mb=16_384, upload_ms=0):
    """The variables that put a process on the mock."""
    flags = [
        f"--xla_gpu_cuda_data_dir={package_folder('nvidia.cuda_nvcc')}",
        "--xla_gpu_autotune_level=0",
        "--xla_gpu_enable_command_buffer=",
        os.environ.get("XLA_FLAGS", ""),
    ]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(
            filter(None, [str(libraries()), os.environ.get("LD_LIBRARY_PATH")])
        ),
        "XLA_FLAGS": " ".join(flags),
        "TF_DISABLE_RZ_CHECK": "1",
        "MOCK_GPUS": str(gpus),
        "MOCK_MEMORY_MB": str(memory_mb),
        "MOCK_UPLOAD_MS": str(upload_ms),
    } | ({"MOCK_COUNTS": str(counts)} if counts else {})
