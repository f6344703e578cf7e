"""Imports TensorFlow with the settings that it reads only once, and without its start-up noise."""

import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

# Defaults: a user who sets one of these keeps their value.
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # convolutions on the CPU are about a third faster
    "TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE": "0",  # or oneDNN plans their gradients anew at every update
    "NO_GCE_CHECK": "true",  # never ask a cloud metadata server who we are
}
_hidden: list[str] = []


def skip_keras_extras() -> None:
    """For a process that is ours alone. What Keras imports only in case it is wanted is slow to load."""
    _hidden[:] = [
        "matplotlib",
        "scipy.signal",
        "scipy.io",
        "scipy.sparse",
        "IPython",
        "boto3",
        "botocore",
        "fsspec",
    ]


def import_tensorflow() -> ModuleType:
    if "tensorflow" not in sys.modules:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        os.environ["KERAS_BACKEND"] = "tensorflow"
        with _importing_quickly():
            if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
                _import_silently()
            else:
                import tensorflow
    import tensorflow

    return tensorflow


class _Deferred:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_tensorflow(), name)


# For modules that are read before TensorFlow is needed. An agent's file is, since it holds its settings.
if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _Deferred()


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    """Looking for garbage among objects that all stay would take a third of the time, and again at exit."""
    hidden, collecting = [name for name in _hidden if name not in sys.modules], gc.isenabled()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes their import fail
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()
        for name in hidden:
            del sys.modules[name]


def _import_silently() -> None:
    """TensorFlow's libraries write to the descriptor while they load, before any log level applies."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno(), 2)
        try:
            import tensorflow
        except Exception:
            noise.seek(0)
            os.write(original, noise.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
    tensorflow.get_logger().setLevel("ERROR")
