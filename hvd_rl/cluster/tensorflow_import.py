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
}
# Keras imports these only in case they are wanted, and they are slow to load.
_KERAS_EXTRAS = (
    "matplotlib",
    "scipy.signal",
    "scipy.io",
    "scipy.sparse",
    "IPython",
    "boto3",
    "botocore",
    "fsspec",
)
_hidden_from_keras: set[str] = set()


def skip_keras_extras() -> None:
    """Makes Keras load without its optional libraries. Call it only in a process that no user's program shares."""
    _hidden_from_keras.update(_KERAS_EXTRAS)


def import_tensorflow() -> ModuleType:
    """Returns the `tensorflow` module, which the first call sets up and imports."""
    if "tensorflow" not in sys.modules:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        os.environ["KERAS_BACKEND"] = "tensorflow"
        with _without_garbage_collection(), _hiding_modules(_hidden_from_keras):
            if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
                _import_silently()
            else:
                import tensorflow
    import tensorflow

    return tensorflow


class _LazyTensorFlow:
    """Stands in for the `tensorflow` module, and imports it when an attribute is first read."""

    def __getattr__(self, name: str) -> Any:
        return getattr(import_tensorflow(), name)


# Modules that are read before TensorFlow is needed import this `tf`. An agent's file does, since it holds its settings.
if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LazyTensorFlow()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keeps the garbage collector away from the objects that the block creates, then and later.

    Those of TensorFlow's import all stay. Searching them would take a third of the import's time, and again at exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _hiding_modules(names: set[str]) -> Iterator[None]:
    """Makes the import of these modules fail within the block, unless they are loaded already."""
    hidden = [name for name in names if name not in sys.modules]
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def _import_silently() -> None:
    """Imports TensorFlow, and shows what it writes to standard error only if that fails.

    Its libraries write to the file descriptor while they load, before any log level applies.
    """
    sys.stderr.flush()
    real_stderr = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno(), 2)
        try:
            import tensorflow
        except Exception:
            noise.seek(0)
            os.write(real_stderr, noise.read())
            raise
        finally:
            os.dup2(real_stderr, 2)
            os.close(real_stderr)
    tensorflow.get_logger().setLevel("ERROR")
