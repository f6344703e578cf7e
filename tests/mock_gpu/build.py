"""Compiles driver.c into a folder of libraries with CUDA's names. x86-64 only."""

import hashlib
import importlib.util
import re
import subprocess
from pathlib import Path

from filelock import FileLock

from hvd_rl.config.cache_folder import cache_folder

_SOURCE = Path(__file__).with_name("driver.c")
_CACHE = cache_folder() / "mock_gpu"
_LIBRARIES = {
    **{"cuda": "cuda.so.1", "cudart": "cudart.so.12", "cudnn": "cudnn.so.9", "nvml": "nvidia-ml.so.1"},
    **{"cublas": "cublas.so.12", "cublasLt": "cublasLt.so.12", "cufft": "cufft.so.11"},
    **{"cusolver": "cusolver.so.11", "cusparse": "cusparse.so.12", "nccl": "nccl.so.2"},
}
_NOT_SUPPORTED = 3  # NVML's answer; a success would leave its outputs unset


def package_folder(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def libraries():
    include = package_folder("tensorflow") / "include"
    lists = {name: (include / f"xla/tsl/cuda/{name}.inc").read_text() for name in _LIBRARIES}
    folder = _CACHE / hashlib.sha256(_SOURCE.read_bytes() + repr(lists).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "built").exists():
            _compile(folder, include, set(re.findall(r'^ *"(\w+)"', "\n".join(lists.values()), re.MULTILINE)))
            (folder / "built").touch()
    return folder


def _compile(folder, include, wanted):
    def call(*command):
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    headers = [f"-I{include}/external/cuda_{name}/include" for name in ("cudart", "nvcc")]
    call("gcc", "-O1", "-fPIC", "-c", _SOURCE, *headers)
    # Every other function that TensorFlow may look up does nothing.
    stubs = [
        f".globl {name}; .type {name},@function; {name}: mov ${_NOT_SUPPORTED * name.startswith('nvml')},%eax; ret"
        for name in sorted(wanted - set(call("nm", "driver.o").split()))
    ]
    (folder / "stubs.s").write_text("\n".join([".text", *stubs, '.section .note.GNU-stack,"",@progbits', ""]))
    call("gcc", "-shared", "-Wl,-Bsymbolic", "-o", "libmock.so", "driver.o", "stubs.s")
    for name in _LIBRARIES.values():
        (folder / f"lib{name}").unlink(missing_ok=True)
        (folder / f"lib{name}").symlink_to("libmock.so")
