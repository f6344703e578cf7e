"""What only NVIDIA's driver can tell: whether there is a GPU that TensorFlow misses, and its free memory."""

import ctypes
import os
import shutil

INSTALL_CUDA = "pip install '.[gpu]' in the hvd_rl checkout"


def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def host_offers_a_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    driver, count = _driver(), ctypes.c_int()
    if driver:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return bool(count.value or shutil.which("nvidia-smi"))


def free_gpu_bytes(index: int) -> int:
    """0 if the driver does not say. TensorFlow only reports what it has taken itself."""
    driver, device, context, earlier = _driver(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if not driver or driver.cuDeviceGet(ctypes.byref(device), index):
        return 0
    if not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        driver.cuCtxGetCurrent(ctypes.byref(earlier))
        driver.cuCtxSetCurrent(context)
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        driver.cuCtxSetCurrent(earlier)
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return free.value
