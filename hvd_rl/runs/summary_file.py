"""A run's `summary.json`, which says how its latest job ended. It is absent while a job trains."""

import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from hvd_rl import __version__

Summary = dict[str, Any]
REACHED = "train.stop_at_return"  # the `stop_reason` of a run that has reached its goal
_PACKAGES = ("tensorflow", "tensorflow-tpu", "keras", "horovod", "numpy", "gymnasium", "ale-py", "minatar")


def read_summary(run: Path) -> Summary | None:
    """Returns None while a job is training, and after one that had no time to write a summary."""
    try:
        summary = json.loads((run / "summary.json").read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and "status" in summary else None


def reached_its_return(summary: Summary) -> bool:
    """Returns whether the run stopped at `train.stop_at_return`, and so has no more to do."""
    return summary["status"] == "stopped" and summary.get("stop_reason") == REACHED


def versions() -> dict[str, str]:
    installed = {"hvd_rl": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            installed[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return installed
