"""Data-parallel DQN and offline RL on Horovod and TensorFlow.

The names in `__all__`, here and in `agents`, are the public API. They load on first use, so that
`--help` and the actor processes never import TensorFlow.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "load_config": "hvd_rl.loading",
    "train": "hvd_rl.training.launch",
    "load_policy": "hvd_rl.serving.policy",
    "evaluate": "hvd_rl.ope.evaluation",
    "predict": "hvd_rl.serving.predict",
    "export": "hvd_rl.serving.export",
    "open_dataset": "hvd_rl.datasets.opening",
    "exit_on_error": "hvd_rl.cli.errors",
    "InputError": "hvd_rl.errors",
    "JobError": "hvd_rl.errors",
}
__all__ = [
    "InputError",
    "JobError",
    "evaluate",
    "exit_on_error",
    "export",
    "load_config",
    "load_policy",
    "open_dataset",
    "predict",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvd_rl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
