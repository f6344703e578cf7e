"""`agent.initial_weights`: the policy of another run, from which a new run starts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvd_rl.config.agent_settings import BINNED_HEADS
from hvd_rl.config.comparing import differences, job_settings
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.networks.growth import grown_weights
from hvd_rl.networks.weights import Weights
from hvd_rl.runs import migrations
from hvd_rl.runs.code import changed_keys, named_code
from hvd_rl.runs.config_file import read_config
from hvd_rl.runs.policy_file import PolicyFile, policy_path, read_policy
from hvd_rl.runs.resume.settling import NETWORK_KEYS
from hvd_rl.specs.spaces import Feature

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_OUTPUT_KEYS = ("agent.head", "agent.value_rescaling")


def read_starting_policy(config: Config) -> PolicyFile | None:
    if config.agent.initial_weights is None:
        return None
    run = Path(config.agent.initial_weights)
    return read_policy(policy_path(run, best=config.agent.initial_policy == "best"))


def require_same_outputs(config: Config) -> None:
    """Refuses a warm start whose weights might fit by their shapes, and would stand for other values."""
    source = _source_config(config) if config.agent.initial_weights else None
    if source is None:
        return
    there = job_settings(source)
    now = job_settings(config)
    for key in _OUTPUT_KEYS:
        if key in there and key in now and there[key] != now[key]:
            raise InputError(
                f"{config.place('agent.initial_weights')}: {config.agent.initial_weights} was trained with "
                f"{key}={str(there[key]).lower()}, and its outputs would mean something else under "
                f"{str(now[key]).lower()}. Set that value here too, or start without its weights."
            )


def starting_digest(config: Config) -> str | None:
    """Returns the digest of the starting policy as it is now, or None if there is none to read."""
    try:
        policy = read_starting_policy(config)
    except InputError:
        return None
    return policy.digest if policy else None


def with_named_weights(policy: PolicyFile, config: Config) -> PolicyFile:
    """Returns the starting policy as an agent's `warm_start` takes it. TensorFlow has to be set up by now."""
    weights = migrations.starting_weights(
        policy.weights, policy.task, policy.frame_stack, _source_config(config), config
    )
    return policy._replace(weights=weights)


def weights_for_task(policy: PolicyFile, network: Network) -> Weights:
    """Returns the starting policy's weights with room for the categories and actions that are new in this run."""
    atoms = getattr(network.heads.get("q"), "outputs_per_action", 1)
    return grown_weights(policy.weights, policy.task, network.task, network.state_dict(), atoms)


def table_features(config: Config, run: Path) -> tuple[Feature, ...]:
    """Returns the features of a run that began with a policy from a table. The source may be gone by a resume."""
    for folder in (
        (config.agent.initial_weights, run) if config.agent.initial_weights and config.env.given else ()
    ):
        with contextlib.suppress(InputError):
            return read_policy(policy_path(Path(folder))).task.observation.features
    return ()


def warm_start_warnings(config: Config, policy: PolicyFile) -> Iterator[str]:
    """Yields how this run's network differs from the policy's, since weights mean the same only in the same one."""
    run = config.agent.initial_weights
    place = config.place("agent.initial_weights")
    for key in changed_keys(policy.code, named_code(config)):
        if key in ("agent.name", "agent.network"):
            yield f"{place}: the code of {key} is not the one that {run} was trained with, so the policy may differ."
    source = _source_config(config)
    if source is None:
        return
    there = job_settings(source)
    now = job_settings(config)
    keys = [key for key in {**there, **now} if _shapes_both_networks(key, there, now)]
    lines = differences(
        {key: there.get(key) for key in keys}, {key: now.get(key) for key in keys}, ("there", "now")
    )
    if lines:
        yield f"{place}: {run} had another network, so its weights may mean something else here:{lines}"


def _shapes_both_networks(key: str, there: dict[str, Any], now: dict[str, Any]) -> bool:
    if key.startswith("agent.network_kwargs"):
        return True
    is_support = key in ("agent.value_min", "agent.value_max") and now.get("agent.head") in BINNED_HEADS
    return (key in NETWORK_KEYS or is_support) and key in there and key in now


def _source_config(config: Config) -> Config | None:
    """Returns None for a policy file that was copied without its config."""
    try:
        return read_config(Path(config.agent.initial_weights or ""))
    except InputError:
        return None
