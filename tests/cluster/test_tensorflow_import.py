"""What importing TensorFlow leaves in the process's environment."""

import contextlib
from types import SimpleNamespace

from hvd_rl.cluster import tensorflow_import


def test_googles_clients_may_still_use_the_machines_identity(monkeypatch):
    """The environment is a stand-in, since the tests' own has to keep every client from the metadata server."""
    environment = {}
    monkeypatch.setattr(tensorflow_import, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(tensorflow_import, "sys", SimpleNamespace(modules={}))
    monkeypatch.setattr(tensorflow_import, "_without_garbage_collection", contextlib.nullcontext)
    monkeypatch.setattr(tensorflow_import, "_import_silently", lambda: None)
    tensorflow_import.import_tensorflow()
    assert {name.partition("_")[0] for name in environment} == {"TF", "KERAS"}
