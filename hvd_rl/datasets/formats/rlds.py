"""RLDS: episodes of steps in a TFDS folder, as envlogger, RL Unplugged and `hvd-rl record` write them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.records import Shard
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.formats.rlds_features import (
    PROPENSITY,
    SIDECAR,
    SIDECAR_VERSION,
    StepFeature,
    observation_path,
    step_features,
    stored_values,
)
from hvd_rl.datasets.formats.rlds_shards import open_shards
from hvd_rl.datasets.guards import Unreadable, listing, read_json, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import SUPPORTED, box_action, unstated_action
from hvd_rl.datasets.steps import Steps, unpaired_episode
from hvd_rl.datasets.values import MASK_KEY, field_of, flags, found_propensities, per_step
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

_ATARI_STACK = 4
_PROBED_EPISODES = 64
_REWARD_AT_END = "Some episodes have a reward on their last step, which by RLDS holds only an observation. "


def open_rlds(source: Source, settings: ReadingSettings) -> Log:
    folder, notes = source.place, Notes()
    files = [folder / "dataset_info.json", folder / "features.json"]
    info, description = map(read_json, files)
    shards = open_shards(folder, info, source.files, settings.splits, notes)
    records = [(shard, index) for shard in shards for index in range(len(shard))]
    if not records:
        raise Unreadable("holds no episodes.")
    with reading(files[1]):
        features = {feature.path: feature for feature in step_features(description)}
        _require_step_fields(features, notes)
    observation = [
        feature for path, feature in features.items() if path[0] == "observation" and feature.readable
    ]
    if any(feature.encoding == "image" and min(feature.shape) < 1 for feature in observation):
        observation = [feature.with_shape_from(_example(*records[0])) for feature in observation]

    sidecar: dict[str, Any] = {}
    if (folder / SIDECAR).exists():
        files.append(folder / SIDECAR)
        sidecar = read_json(files[-1])
    with reading(files[-1]):
        if sidecar:
            spec, action = _own_spaces(sidecar, features)
            observation = [features[observation_path(field.path)] for field in spec.fields]
        else:
            spec = ObservationSpec(tuple(field_of(f.path[1:], f.shape, f.dtype) for f in observation))
            action = None
        action = action or _unstated_action(features, records, notes)
        if action and action.counts:
            raise Unreadable(f"its actions are compound (a MultiDiscrete space). {SUPPORTED}")

    atari = str(info.get("name")).startswith("rlu_atari") or (
        "checkpoint_id" in description["featuresDict"]["features"]
        and any(f.shape == (84, 84, 1) for f in spec.fields[:1])
    )
    last_step = settings.last_step
    if last_step == "auto" and atari and _rewards_on_last_steps(records, features[("reward",)]):
        last_step = "transition"
    mask = None if action and action.low else features.get((MASK_KEY,))
    mask_width = max(mask.shape[0], 0) if mask and mask.readable and len(mask.shape) == 1 else 0
    decoder = _Decoder(
        features, observation, action, last_step, atari, own=bool(sidecar), masked=bool(mask_width)
    )
    parts = [
        LogPart(f"{shard.path}: record {index}", partial(decoder.read, shard, index, number))
        for number, (shard, index) in enumerate(records)
    ]
    stack = sidecar.get("frame_stack", _ATARI_STACK if atari else None)
    files += [shard.path for shard in shards]
    normalized = bool(sidecar.get("actions_normalized"))
    return Log(
        "RLDS",
        files,
        spec,
        action,
        parts,
        notes,
        frame_stack=stack,
        mask_width=mask_width,
        actions_normalized=normalized,
    )


def _example(shard: Shard, index: int) -> Any:
    with reading(f"{shard.path}: record {index}"):
        return Example.FromString(shard.read(index))


def _require_step_fields(features: dict[tuple[str, ...], StepFeature], notes: Notes) -> None:
    names = sorted({path[0] for path in features})
    for name in ("observation", "action", "reward", "is_terminal"):
        if name not in names:
            raise Unreadable(f"the steps have no `{name}`; they have {listing(names)}.")
    for path, feature in features.items():
        if feature.readable or (path[0] == "observation" and notes.leaves_out(path[1:])):
            continue
        if path[0] in ("observation", "action", "reward"):
            raise Unreadable(f"{feature.key} is a {feature.encoding} feature, not numbers or an image.")


def _action_features(features: dict[tuple[str, ...], StepFeature]) -> list[StepFeature]:
    return [feature for path, feature in features.items() if path[0] == "action"]


def _unstated_action(
    features: dict[tuple[str, ...], StepFeature], records: list[tuple[Shard, int]], notes: Notes
) -> ActionSpec | None:
    if one := features.get(("action",)):
        return unstated_action(one.shape, one.dtype, (one.decode(_example(*record)) for record in records))
    # Robot logs name the parts of an action.
    parts = _action_features(features)
    if not any(np.dtype(part.dtype).kind == "f" for part in parts) or any(-1 in part.shape for part in parts):
        raise Unreadable(f"its actions are compound: steps/action is a dictionary. {SUPPORTED}")
    sizes = {"/".join(part.path[1:]): math.prod(part.shape) for part in parts}
    order = listing(f"{name} ({size})" for name, size in sizes.items())
    notes.warn(f"steps/action is a dictionary, which is read as one vector of {order}.")
    return box_action([sum(sizes.values())])


def _own_spaces(
    sidecar: dict[str, Any], features: dict[tuple[str, ...], StepFeature]
) -> tuple[ObservationSpec, ActionSpec | None]:
    if sidecar.get("version") != SIDECAR_VERSION:
        raise Unreadable(f"has version {sidecar.get('version')}; this hvd_rl reads {SIDECAR_VERSION}.")
    spec = ObservationSpec.from_json(sidecar["observation"])
    described = {observation_path(field.path): (field.shape, field.dtype) for field in spec.fields}
    if described != {path: (f.shape, f.dtype) for path, f in features.items() if path[0] == "observation"}:
        raise Unreadable("describes other observations than features.json does.")
    return spec, sidecar["action"] and ActionSpec.from_json(sidecar["action"])


def _rewards_on_last_steps(records: list[tuple[Shard, int]], reward: StepFeature) -> bool:
    """Every rank must read last steps the same way, so all look at the same spread of episodes."""
    for position in np.unique(np.linspace(0, len(records) - 1, _PROBED_EPISODES).round().astype(int)):
        if reward.decode(_example(*records[position]))[-1:].any():
            return True
    return False


@dataclass(frozen=True)
class _Decoder:
    features: dict[tuple[str, ...], StepFeature]
    observation: list[StepFeature]
    action: ActionSpec | None
    last_step: str
    atari: bool
    own: bool  # written by this project, with ids and leading steps
    masked: bool

    def read(self, shard: Shard, index: int, number: int, notes: Notes) -> Iterator[Episode]:
        example = _example(shard, index)
        rewards = per_step(self.features[("reward",)].decode(example), "steps/reward")
        count = len(rewards)
        if any(stored_values(example, "invalid")):
            notes.drop("the episode is marked invalid", count)
            return
        terminated, ended = self._ends(example, count)
        observations = tuple(feature.decode(example, count) for feature in self.observation)
        parts = [feature.decode(example, count) for feature in _action_features(self.features)]
        if not count:
            return
        whole = ("action",) in self.features
        actions = parts[0] if whole else np.hstack([part.reshape(count, -1) for part in parts])
        name = self._name(example, number)
        masks = self.features[(MASK_KEY,)].decode(example, count) if self.masked else None
        if self._last_is_transition(rewards[-1] != 0, notes):
            logged = self._propensities(example, count, notes)
            steps = Steps(observations, actions, rewards, (), masks, logged)
            yield from unpaired_episode(name, steps, terminated, notes)
        elif count == 1:
            notes.drop("the episode has an observation but no action")
        else:
            lead = stored_values(example, "lead")[0] if self.own else 0
            logged = self._propensities(example, count - 1, notes)
            yield Episode(
                name, observations, actions[:-1], rewards[:-1], terminated, ended, masks, lead, logged
            )

    def _propensities(self, example: Any, steps: int, notes: Notes) -> np.ndarray | None:
        feature = self.features.get((PROPENSITY,))
        if not (feature and feature.readable):
            return None
        return found_propensities(
            lambda: feature.decode(example)[:steps], steps, self.action, notes, feature.key
        )

    def _ends(self, example: Any, count: int) -> tuple[bool, bool]:
        """Whether the last step is terminal, and whether it is marked as the last."""
        marked = {}
        for name, allowed in (("is_first", 0), ("is_terminal", count - 1), ("is_last", count - 1)):
            feature = self.features.get((name,))
            steps = np.flatnonzero(flags(feature.decode(example, count), feature.key) if feature else False)
            for step in steps:
                if step != allowed:
                    raise Unreadable(f"step {step} of {count} has {name} set, inside the episode.")
            marked[name] = len(steps) > 0
        return marked["is_terminal"], marked["is_last"]

    def _last_is_transition(self, rewarded: bool, notes: Notes) -> bool:
        if self.last_step != "auto" or not rewarded:
            return self.last_step == "transition"
        if self.atari:
            notes.warn(
                f"{_REWARD_AT_END}Those steps are read as transitions. "
                "To read every last step that way, set dataset.last_step=transition."
            )
        else:
            notes.warn(
                f"{_REWARD_AT_END}Those rewards are left out. "
                "If last steps hold real actions, set dataset.last_step=transition."
            )
        return self.atari

    def _name(self, example: Any, number: int) -> int | str:
        """Other writers' `episode_id` need not be unique, so their episodes go by position."""
        if not self.own:
            return number
        text: str = stored_values(example, "episode_id")[0].decode(errors="surrogateescape")
        return int(text) if stored_values(example, "numeric_id")[0] else text
