"""Imports TensorFlow with the settings that it reads only once, and without its start-up noise."""

import os
import sys
import tempfile
from types import ModuleType

# Defaults: a user who sets one of these keeps their value.
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # convolutions on the CPU are about a third faster
    "NO_GCE_CHECK": "true",  # never ask a cloud metadata server who we are
}


def import_tensorflow() -> ModuleType:
    if "tensorflow" not in sys.modules:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        os.environ["KERAS_BACKEND"] = "tensorflow"
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
            _import_silently()
    import tensorflow

    return tensorflow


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
