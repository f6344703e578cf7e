"""Opens what earlier releases stored. No other file knows of format 1.

Releases 311be2c and cedd7f0 both wrote format 1, the second with more fields. Each function here takes something
of any format, and returns it as the rest of the package expects it. No stored file is rewritten: a run that
resumes goes on in the present format. `tests/runs/test_released_runs.py` opens real runs of both releases.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvd_rl.agents.registry import make_agent
from hvd_rl.config.comparing import FREE_ON_RESUME
from hvd_rl.config.keys import nest
from hvd_rl.config.provenance import Origin
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.networks.weights import Weights
from hvd_rl.specs.spaces import TaskSpec

if TYPE_CHECKING:
    from hvd_rl.datasets.dataset import Dataset
    from hvd_rl.networks.network import Network

Json = dict[str, Any]

# Settings
#
# Format 1 listed every agent's keys for every run. That needs no migration, since other agents' keys are ignored.

_ORIGIN_COMMENT = "# origin: "
# The presets that named another agent in 311be2c than they do now.
_EARLIER_AGENTS = {"offline": "cql"}
# What a stored run did before it had these keys.
_EARLIER_AGENT_VALUES = {"fit_units": False, "cut_returns": False}
_EARLIER_BRQ_VALUES = {"rewards_by_ending": False, "td_weight": 1.0, "cutoff_rise": 5.0}
_EARLIER_DATASET_VALUES = {"strict": False, "hold_out_latest": False}


def config_data(file: Path, data: Json) -> Json:
    """Returns the YAML of a stored config. cedd7f0 wrote the origin as JSON, in a comment on the second line."""
    agent = data.get("agent")
    if isinstance(agent, dict) and _shared_its_torso(agent.get("name"), agent.get("network")):
        data = data | {"agent": {"shared_torso": True} | agent}
    if isinstance(agent, dict):
        data = data | {"agent": _earlier_agent_values(agent.get("name"), agent) | data["agent"]}
    dataset = data.get("dataset")
    if isinstance(dataset, dict) and "strict" not in dataset:
        data = data | {"dataset": _dataset_values(dataset, has_log=bool(dataset.get("path")))}
    with contextlib.suppress(OSError, ValueError, RecursionError):
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            stream.readline(200)
            comment = stream.readline(1 << 20)
        if comment.startswith(_ORIGIN_COMMENT):
            data = {"origin": json.loads(comment.removeprefix(_ORIGIN_COMMENT))} | data
    return data


def _earlier_agent_values(agent: object, stored_keys: Container[str]) -> Json:
    values: Json = {} if "fit_units" in stored_keys else _EARLIER_AGENT_VALUES
    return values | _EARLIER_BRQ_VALUES if agent == "brq" else values


def _dataset_values(stored: Json, *, has_log: bool) -> Json:
    """Returns the `dataset` keys of a run from before `dataset.strict`, which goes on reading its log as it did.

    Then `actions_normalized: false` was the default, and said nothing.
    """
    values = dict(stored)
    if values.get("actions_normalized") is False:
        del values["actions_normalized"]
    return _EARLIER_DATASET_VALUES | values if has_log else values


def _shared_its_torso(agent: object, network: object) -> bool:
    """311be2c had no `agent.shared_torso`, and its actors and critics always shared a network of the user's."""
    return agent in ("ppo", "impala") and ":" in str(network)


def assumed_origin(today: Origin, stored: Mapping[str, Any]) -> Origin | None:
    """Returns an origin for a run of 311be2c, which recorded none, and whose settings are `stored`.

    Nothing tells that run's overrides from its preset's values, so all count as the preset's, and the run keeps
    them. That is only for a command that may have begun it: one with its env, agent and seed. For another this
    returns None, and comparing the settings then shows the difference.
    """
    agent = _EARLIER_AGENTS.get(today.preset or "", today.inherited["agent.name"])
    then = today.inherited | {"agent.name": agent}
    for keys in (["env.id", "env.factory"], ["agent.name"], ["seed"]):
        if today.given.isdisjoint(keys) and any(then[key] != stored[key] for key in keys):
            return None

    def is_of_one_job(key: str) -> bool:
        return key.startswith(FREE_ON_RESUME) and not key.startswith(
            ("train.env_steps", "train.updates", "evaluation.")
        )

    of_the_job = {key: value for key, value in then.items() if is_of_one_job(key)}
    of_the_run = {key: value for key, value in stored.items() if not is_of_one_job(key)}
    return Origin(today.preset, of_the_job | of_the_run | {"agent.name": agent})


def with_stored_env_kwargs(config: Config, stored: Config) -> Config:
    """311be2c passed `env.kwargs.config.x=5` as one argument named `config.x`, and its runs keep that env."""

    def as_overrides(kwargs: Mapping[str, Any]) -> Json:
        return nest({f"env.kwargs.{name}": value for name, value in kwargs.items()})

    if config.env.kwargs == stored.env.kwargs or as_overrides(config.env.kwargs) != as_overrides(
        stored.env.kwargs
    ):
        return config
    return config.model_copy(update={"env": config.env.model_copy(update={"kwargs": stored.env.kwargs})})


# Checkpoints and policy files


def manifest(data: Json) -> Json:
    """Returns a checkpoint's manifest. Format 1 had each part's state among its own fields."""
    has_log = bool(data.get("dataset_fingerprint"))
    data = data | {"settings": _manifest_settings(data["settings"], has_log=has_log)}
    if data["format_version"] > 1:
        return data
    progress = data["progress"]
    reporter_fields = ("episodes", "recent_returns", "logged_at", "seconds", "phase_seconds")
    parts = {
        "observation_statistics": data["statistics"],
        "reporter": {name: progress[name] for name in reporter_fields},
        "evaluator": {"evaluated_at": progress["evaluated_at"], "latest": progress.get("evaluation", {})},
    }
    if data.get("return_statistics"):
        parts["reward_normalizer"] = {"returns": data["return_statistics"]}
    settings = data["settings"]
    if _shared_its_torso(settings["agent.name"], settings["agent.network"]):
        settings = {"agent.shared_torso": True} | settings
    run_id = data.get("run_id") or data["learner"]["sha256"][:12]
    return {
        "initial_weights_sha256": None,
        "code": {},
        "changes": [],
        **data,
        "format_version": 2,
        "run_id": run_id,
        "jobs": data.get("jobs") or [(run_id, data["number"])],
        "settings": settings,
        "task": _task(data["task"]),
        "progress": {
            name: progress[name] for name in ("env_steps", "updates", "skipped_updates", "refill_until")
        },
        "parts": parts,
    }


def _manifest_settings(settings: Json, *, has_log: bool) -> Json:
    agent_keys = {key.removeprefix("agent.") for key in settings}
    earlier = _earlier_agent_values(settings.get("agent.name"), agent_keys)
    settings = {f"agent.{key}": value for key, value in earlier.items()} | settings
    if "dataset.strict" in settings:
        return settings
    dataset = {key.removeprefix("dataset."): settings[key] for key in settings if key.startswith("dataset.")}
    others = {key: value for key, value in settings.items() if not key.startswith("dataset.")}
    return others | {
        f"dataset.{key}": value for key, value in _dataset_values(dataset, has_log=has_log).items()
    }


def policy_facts(facts: Json) -> Json:
    """Returns a policy file's facts. In format 1 the weights had numbers, which stand in for their names."""
    if facts["format_version"] > 1:
        return facts
    numbers = [str(number) for number in range(facts["weights"])]
    return {"code": {}, "picked": None, **facts, "task": _task(facts["task"]), "weights": numbers}


def _task(task: Json) -> Json:
    layouts = task.get("layouts") or [
        _unrecorded_layout(field["shape"]) for field in task["observation"]["fields"]
    ]
    return {"allowed_column": "", "row_order": {}, **task, "layouts": layouts}


def _unrecorded_layout(shape: Sequence[int]) -> str:
    """Returns how 311be2c read an array of this shape, which its weights depend on."""
    if len(shape) == 3:
        return "CH(FW)" if shape[1] >= 36 and shape[0] < 17 < shape[2] else "HWC"
    return "HW" if len(shape) == 2 else "none"


# Weights
#
# Format 1 numbered the weights in the order in which a network and a learner still list them.


def policy_weights(weights: Weights, network: Network) -> Weights:
    """Returns a policy's weights by name, given a network like the one that it was saved from."""
    if "0" not in weights:
        return weights
    arrays = list(weights.values())
    if _has_idle_units(network, len(arrays)):
        arrays.pop()
    return _named(arrays, list(network.named_weights), weights)


def learner_state(state: Weights, names: Sequence[str], network: Network) -> Weights:
    """Returns a checkpoint's `learner.npz` with these names, which are those of the learner that it is for."""
    if "online/0" not in state:
        return state
    count = sum(name.startswith("online/") for name in state)
    idle = (f"online/{count - 1}", f"target/{count - 1}") if _has_idle_units(network, count) else ()
    in_order = sorted(state.keys() - set(idle), key=_place_in_learner)
    return _named([state[name] for name in in_order], names, state)


def _place_in_learner(numbered: str) -> tuple[int, int, int]:
    """Orders names such as `online/3` and `optimizer1/0` as a learner lists its state."""
    group, _, number = numbered.partition("/")
    kind = group.rstrip("0123456789")
    kinds = ("online", "target", "loss", "optimizer", "target_copies")
    return kinds.index(kind), int(group.removeprefix(kind) or 0), int(number)


def _has_idle_units(network: Network, stored_count: int) -> bool:
    """Under `agent.scale_rewards`, which it does not use, cedd7f0's pqn had one more weight that never changed."""
    return network.settings.name == "pqn" and stored_count == len(network.weights) + 1


def _named(arrays: Sequence[Any], names: Sequence[str], unnamed: Weights) -> Weights:
    """Leaves weights of another network unnamed, for loading to refuse."""
    return dict(zip(names, arrays, strict=True)) if len(arrays) == len(names) else unnamed


def starting_weights(
    weights: Weights, task: TaskSpec, frame_stack: int, source: Config | None, config: Config
) -> Weights:
    """Returns by name the weights of another run's policy, from which a run with `config` starts.

    To learn their names, this builds the network of that run, whose config is `source`. The folder's own code is
    not trusted, so the code that `config` names stands in for it.
    """
    if "0" not in weights:
        return weights
    settings = config.agent
    if source and not source.agent.is_plug_in:
        stands_in = ":" in source.agent.network
        code = {"network": settings.network, "network_kwargs": settings.network_kwargs} if stands_in else {}
        settings = source.agent.model_copy(update=code)
    try:
        return policy_weights(weights, make_agent(settings).network(task, frame_stack))
    except (
        InputError
    ):  # the same network is built again for the run itself, which reports what is wrong with it
        return weights


# Datasets

_SAMPLES = 32
_SAMPLE_BYTES = 16 << 10


def has_fingerprint(dataset: Dataset, stored: str | None) -> bool:
    """Returns whether a run that holds the fingerprint `stored` was trained on this data."""
    if stored == dataset.fingerprint:
        return True
    return dataset.fingerprint_with is not None and stored == dataset.fingerprint_with(_samples_of)


def _samples_of(file: Path) -> bytes:
    """Returns all that 311be2c read of a large file."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        places = ((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1) for sample in range(_SAMPLES))
        return b"".join(os.pread(stream.fileno(), _SAMPLE_BYTES, place) for place in places)


# Drafts

_DRAFT = re.compile(
    r"\.(config\.yaml|summary\.json|metrics\.jsonl|(best_)?policy\.npz"
    r"|manifest\.json|learner\.npz|(priorities-\d+|[0-9a-f]{32})\.npz\.lz4)\.\d+\.partial"
)


def remove_drafts(folder: Path) -> None:
    """Removes the half-written files that a killed job of 311be2c left in one of a run's folders."""
    for file in folder.glob(".*.partial"):
        if _DRAFT.fullmatch(file.name):
            file.unlink(missing_ok=True)
