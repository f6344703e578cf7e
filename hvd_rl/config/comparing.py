"""Which settings make two configs different experiments, and how to show the difference."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvd_rl.config.keys import CODE_KEYS, WRAPPERS, flatten
from hvd_rl.config.secrets import masked, without_secrets
from hvd_rl.config.settings import Config
from hvd_rl.config.values import map_wrappers

# These say where things lie on one host. A dataset is known by its fingerprint instead.
_HOST_KEYS = (
    "dataset.path",
    "dataset.cache_folder",
    "dataset.memory_budget_gb",
    "actors.python",
    "cluster.threads",
)
# These say how a job is run and watched, and for how long, so each job of a run may have its own.
# A name that ends in a dot stands for its whole section.
FREE_ON_RESUME = (
    "train.env_steps",
    "train.updates",
    "train.max_seconds",
    "train.stop_at_return",
    "train.eager",
    "actors.processes",
    "actors.policy_device",
    "actors.timeout_seconds",
    "actors.max_restarts",
    "replay.device",
    "evaluation.",
    "checkpoint.",
    "cluster.",
    "tracking.",
)


def job_settings(config: Config) -> dict[str, Any]:
    """Returns what all ranks of a job have to agree on. Code counts by its file's name, as a project may move.

    No secret is among them.
    """
    flat = without_secrets(flatten(masked(config).model_dump(), "config"))
    for key in (*CODE_KEYS, "agent.initial_weights"):
        if flat[key]:
            flat[key] = Path(flat[key]).name
    flat["env.id"] = _without_folder(flat["env.id"])
    flat[WRAPPERS] = map_wrappers(_without_folder, flat[WRAPPERS])
    return {key: value for key, value in flat.items() if key not in _HOST_KEYS and value != {}}


def _without_folder(reference: str | None) -> str | None:
    file, _, name = (reference or "").rpartition(".py:")
    return f"{Path(file).name}.py:{name}" if file else reference


def experiment_settings(config: Config) -> dict[str, Any]:
    """Returns what has to stay the same for the whole of a run."""
    fixed = {key: value for key, value in job_settings(config).items() if not key.startswith(FREE_ON_RESUME)}
    return fixed | {"the kind of run": "online" if config.online else "offline"}


def changed_values(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns both values of each key in which the two differ."""
    keys = {**first, **second}
    return {str(key): (first.get(key), second.get(key)) for key in keys if first.get(key) != second.get(key)}


def differences(first: Mapping[str, Any], second: Mapping[str, Any], names: tuple[str, str]) -> str:
    """Returns one line for each key that differs, such as `seed: 0 there, 1 now`."""
    return "".join(
        f"\n  {key}: {json.dumps(first_value)} {names[0]}, {json.dumps(second_value)} {names[1]}"
        for key, (first_value, second_value) in changed_values(first, second).items()
    )
