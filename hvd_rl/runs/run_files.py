"""A run's `config.yaml` and `summary.json`."""

import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from hvd_rl import __version__
from hvd_rl.atomic import write_whole
from hvd_rl.config.origin import RUN_MARK, stored_text
from hvd_rl.config.settings import Config
from hvd_rl.config.yaml_text import read_yaml
from hvd_rl.errors import InputError
from hvd_rl.loading import config_from_data

FORMAT_VERSION = 1
REACHED = "train.stop_at_return"  # a `stop_reason`
_PACKAGES = ("tensorflow", "tensorflow-tpu", "keras", "horovod", "numpy", "gymnasium", "ale-py", "minatar")


def write_config(run: Path, config: Config) -> None:
    write_whole(run / "config.yaml", stored_text(f"{RUN_MARK}{FORMAT_VERSION}", config))


def is_run(run: Path) -> bool:
    try:
        with (run / "config.yaml").open("rb") as file:
            return RUN_MARK.encode() in file.readline(200)
    except OSError:
        return False


def read_config(run: Path) -> Config:
    file = run / "config.yaml"
    if not (is_run(run) or (file.is_file() and (run / "checkpoints").is_dir())):
        raise InputError(f"{run}: is not a run folder. `hvd-rl train` writes one, with a config.yaml in it.")
    data = read_yaml(file)
    if not isinstance(data, dict):
        raise InputError(f"{file}: holds no settings.")
    return config_from_data(data, str(file))


def read_summary(run: Path) -> dict[str, Any] | None:
    """None while a job is training, and after one that had no time to write it."""
    try:
        summary = json.loads((run / "summary.json").read_bytes())
    except (OSError, ValueError):
        return None
    return summary if isinstance(summary, dict) and "status" in summary else None


def reached_its_return(summary: dict[str, Any]) -> bool:
    """Such a run is stopped, and has no more to do."""
    return summary["status"] == "stopped" and summary.get("stop_reason") == REACHED


def versions() -> dict[str, str]:
    found = {"hvd_rl": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found
