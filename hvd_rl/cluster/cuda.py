"""Asks NVIDIA's driver what only it can tell: whether there is a GPU that TensorFlow misses, and its free memory."""

import ctypes
import os
import shutil

INSTALL_CUDA = "pip install '.[gpu]' in the hvd_rl checkout"
_CUDA_SUCCESS = 0


def _load_driver() -> ctypes.CDLL | None:
    """Returns the initialised driver library, or None if there is none that works."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == _CUDA_SUCCESS else None


def host_offers_a_gpu() -> bool:
    """Returns whether the host seems to have a GPU that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    count = ctypes.c_int()
    if driver := _load_driver():
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value > 0 or shutil.which("nvidia-smi") is not None


def free_gpu_bytes(index: int) -> int:
    """Returns a GPU's free memory, or 0 if the driver does not say. TensorFlow only knows what it has taken."""
    driver = _load_driver()
    device = ctypes.c_int()
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), index) != _CUDA_SUCCESS:
        return 0
    context = ctypes.c_void_p()
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) != _CUDA_SUCCESS:
        return 0
    previous_context = ctypes.c_void_p()
    free = ctypes.c_size_t()
    total = ctypes.c_size_t()
    driver.cuCtxGetCurrent(ctypes.byref(previous_context))
    driver.cuCtxSetCurrent(context)
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxSetCurrent(previous_context)
    driver.cuDevicePrimaryCtxRelease_v2(device)
    return free.value
