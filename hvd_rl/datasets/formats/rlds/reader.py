"""Reads an RLDS dataset. Each record of its shards is one episode, as a `tf.train.Example`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.records import Shard
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.episodes.steps import Steps, unpaired_episode
from hvd_rl.datasets.formats.rlds.features import (
    PROPENSITY,
    SIDECAR,
    SIDECAR_VERSION,
    StepFeature,
    action_path,
    observation_path,
    step_features,
    stored_values,
)
from hvd_rl.datasets.formats.rlds.shards import open_shards
from hvd_rl.datasets.guards import Unreadable, listing, read_json, reading
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import SUPPORTED, box_action, unstated_action
from hvd_rl.datasets.values import MASK_KEY, field_of, flags, found_propensities, per_step
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

_ATARI_STACK = 4
_PROBED_EPISODES = 64
_REWARD_AT_END = (
    "its last step has a reward, though by RLDS it holds only the final observation. If last steps hold a real "
    "action and its reward, set dataset.last_step=transition. If those are filler, set dataset.last_step=observation."
)

_Features = dict[tuple[str, ...], StepFeature]  # by their paths below `steps`


class _Record(NamedTuple):
    shard: Shard
    number: int  # within the shard

    @property
    def place(self) -> str:
        return f"{self.shard.path}: record {self.number}"

    def example(self) -> Example:
        with reading(self.place):
            return Example.FromString(self.shard.read(self.number))


def open_rlds(source: Source, settings: ReadingSettings) -> Log:
    folder = source.place
    notes = Notes()
    info_file = folder / "dataset_info.json"
    features_file = folder / "features.json"
    info = read_json(info_file)
    description = read_json(features_file)
    shards = open_shards(folder, info, source.files, settings, notes)
    records = [_Record(shard, number) for shard in shards for number in range(len(shard))]
    if not records:
        raise Unreadable("holds no episodes.")
    with reading(features_file):
        features = {feature.path: feature for feature in step_features(description)}
        _require_step_fields(features, notes)
    observation = [feature for feature in _features_of("observation", features) if feature.readable]
    if any(feature.has_open_size for feature in observation):
        first_example = records[0].example()
        observation = [feature.with_shape_from(first_example) for feature in observation]

    # Only datasets that this package wrote have a sidecar, which states their spaces.
    metadata_files = [info_file, features_file]
    sidecar: dict[str, Any] = {}
    if (folder / SIDECAR).exists():
        metadata_files.append(folder / SIDECAR)
        sidecar = read_json(folder / SIDECAR)
    with reading(folder / SIDECAR if sidecar else features_file):
        if sidecar:
            spec, action = _sidecar_spaces(sidecar, features)
            observation = [features[observation_path(field.path)] for field in spec.fields]
        else:
            fields = [field_of(feature.path[1:], feature.shape, feature.dtype) for feature in observation]
            spec = ObservationSpec(tuple(fields))
            action = None
        action = action or _unstated_action(features, records, notes)

    is_atari = _is_rl_unplugged_atari(info, description, spec)
    last_step = settings.last_step
    if last_step == "auto" and is_atari and _has_rewards_on_last_steps(records, features[("reward",)]):
        last_step = "transition"
    if last_step == "auto" and not (is_atari or settings.strict):
        last_step = "observation"
    mask = None if action and action.low else _mask_feature(features, strict=settings.strict)
    mask_width = _mask_width(mask, records[0], features[("reward",)]) if mask else 0
    decoder = _Decoder(
        features, observation, action, last_step, is_atari, has_sidecar=bool(sidecar), mask=mask
    )
    parts = [
        LogPart(record.place, partial(decoder.read, record, position))
        for position, record in enumerate(records)
    ]
    return Log(
        "RLDS",
        [*metadata_files, *(shard.path for shard in shards)],
        spec,
        action,
        parts,
        notes,
        frame_stack=sidecar.get("frame_stack", _ATARI_STACK if is_atari else None),
        mask_width=mask_width,
        actions_normalized=sidecar.get("actions_normalized"),
    )


def _features_of(name: str, features: _Features) -> list[StepFeature]:
    """Returns the arrays under one key of a step: several if it is a dictionary."""
    return [feature for feature in features.values() if feature.path[0] == name]


def _require_step_fields(features: _Features, notes: Notes) -> None:
    """Refuses steps that lack a field or have one that cannot be read, unless that can be left out."""
    names = sorted({path[0] for path in features})
    for name in ("observation", "action", "reward", "is_terminal"):
        if name not in names:
            raise Unreadable(f"the steps have no `{name}`; they have {listing(names)}.")
    for (name, *keys), feature in features.items():
        if feature.readable or name not in ("observation", "action", "reward"):
            continue
        if name == "observation" and notes.leaves_out(tuple(keys)):
            continue
        raise Unreadable(f"{feature.key} is a {feature.encoding} feature, not numbers or an image.")


def _unstated_action(features: _Features, records: list[_Record], notes: Notes) -> ActionSpec | None:
    """Returns a Box, or None for discrete actions."""
    if feature := features.get(("action",)):
        logged_actions = (feature.decode(record.example()) for record in records)
        return unstated_action(feature.shape, feature.dtype, logged_actions)
    # Robot logs name the parts of an action.
    parts = _features_of("action", features)
    if not any(np.dtype(part.dtype).kind == "f" for part in parts) or any(-1 in part.shape for part in parts):
        raise Unreadable(f"its actions are compound: steps/action is a dictionary. {SUPPORTED}")
    sizes = {"/".join(part.path[1:]): math.prod(part.shape) for part in parts}
    order = listing(f"{name} ({size})" for name, size in sizes.items())
    notes.warn(f"steps/action is a dictionary, which is read as one vector of {order}.")
    return box_action([sum(sizes.values())])


def _sidecar_spaces(
    sidecar: dict[str, Any], features: _Features
) -> tuple[ObservationSpec, ActionSpec | None]:
    if sidecar.get("version") != SIDECAR_VERSION:
        raise Unreadable(f"has version {sidecar.get('version')}; this hvd_rl reads {SIDECAR_VERSION}.")
    spec = ObservationSpec.from_json(sidecar["observation"])
    described = {observation_path(field.path): (field.shape, field.dtype) for field in spec.fields}
    stored = {
        feature.path: (feature.shape, feature.dtype) for feature in _features_of("observation", features)
    }
    if described != stored:
        raise Unreadable("describes other observations than features.json does.")
    return spec, ActionSpec.from_json(sidecar["action"]) if sidecar["action"] else None


def _is_rl_unplugged_atari(info: dict[str, Any], description: dict[str, Any], spec: ObservationSpec) -> bool:
    if str(info.get("name")).startswith("rlu_atari"):
        return True
    has_atari_frames = bool(spec.fields) and spec.fields[0].shape == (84, 84, 1)
    return has_atari_frames and "checkpoint_id" in description["featuresDict"]["features"]


def _has_rewards_on_last_steps(records: list[_Record], reward: StepFeature) -> bool:
    """Probes a fixed spread of episodes, since every rank must read last steps the same way."""
    positions = np.unique(np.linspace(0, len(records) - 1, _PROBED_EPISODES).round().astype(int))
    return any(reward.decode(records[position].example())[-1:].any() for position in positions)


def _mask_feature(features: _Features, *, strict: bool) -> StepFeature | None:
    """Returns a step's action mask, which may lie in its `info`. One in the observation is read with that."""
    mask = features.get((MASK_KEY,))
    if not strict:
        return mask if mask and mask.readable and len(mask.shape) == 1 and mask.shape[0] > 0 else None
    nested = (features[path] for path in features if path[-1] == MASK_KEY and path[0] != "observation")
    return mask or next(nested, None)


def _mask_width(mask: StepFeature, first: _Record, reward: StepFeature) -> int:
    """Returns the length of a step's mask. Where the features leave it open, the first episode shows it."""
    example = first.example()
    return max(1, _stored_masks(mask, example, len(reward.decode(example))).shape[1])


def _stored_masks(mask: StepFeature, example: Example, steps: int) -> np.ndarray:
    """Returns an episode's masks, or none if they are malformed, which is refused later unless they are ignored."""
    if mask.readable and -1 not in mask.shape:
        return mask.decode(example, steps).reshape(steps, math.prod(mask.shape))
    # TFDS stores lists of an open length end to end, with their lengths beside them.
    lengths = set(stored_values(example, f"{mask.key}/ragged_row_lengths_0"))
    flat = stored_values(example, f"{mask.key}/ragged_flat_values")
    return np.reshape(flat, (steps, -1)) if len(lengths) == 1 and len(flat) else np.zeros((steps, 0))


@dataclass(frozen=True)
class _Decoder:
    """Turns records into episodes."""

    features: _Features
    observation: list[StepFeature]  # in the order of the spec's fields
    action: ActionSpec | None
    last_step: str  # dataset.last_step
    is_atari: bool
    has_sidecar: bool  # its episodes then have ids and leading steps
    mask: StepFeature | None

    def read(self, record: _Record, position: int, notes: Notes) -> Iterator[Episode]:
        """Yields the record's episode, if it has a transition. `position` is its place in the dataset."""
        example = record.example()
        rewards = per_step(self.features[("reward",)].decode(example), "steps/reward")
        count = len(rewards)
        if any(stored_values(example, "invalid")):
            notes.drop("the episode is marked invalid", count)
            return
        self._has_flag(example, count, "is_first", at_step=0)  # only to refuse one in another place
        terminated = self._has_flag(example, count, "is_terminal", at_step=count - 1)
        ended = self._has_flag(example, count, "is_last", at_step=count - 1)
        observations = tuple(feature.decode(example, count) for feature in self.observation)
        action_parts = [feature.decode(example, count) for feature in _features_of("action", self.features)]
        if not count:
            return
        if self.action and self.action.parts:
            features = [self.features[action_path(part.path)] for part in self.action.parts]
            actions = self.action.join([feature.decode(example, count) for feature in features])
        elif ("action",) in self.features:
            actions = action_parts[0]
        else:
            actions = np.hstack([part.reshape(count, -1) for part in action_parts])
        episode_id = self._episode_id(example, position)
        masks = _stored_masks(self.mask, example, count) if self.mask else None

        if self._last_is_transition(abs(rewards[-1].item()) > 0):
            propensities = self._propensities(example, count, notes)
            steps = Steps(observations, actions, rewards, masks=masks, propensities=propensities)
            yield from unpaired_episode(episode_id, steps, terminated, notes)
        elif count == 1:
            notes.drop("the episode has an observation but no action")
        else:
            yield Episode(
                id=episode_id,
                observations=observations,
                actions=actions[:-1],
                rewards=rewards[:-1],
                terminated=terminated,
                truncated=ended,  # which counts only if it is not terminated
                masks=masks,
                lead=stored_values(example, "lead")[0] if self.has_sidecar else 0,
                propensities=self._propensities(example, count - 1, notes),
            )

    def _propensities(self, example: Example, steps: int, notes: Notes) -> np.ndarray | None:
        feature = self.features.get((PROPENSITY,))
        if not (feature and feature.readable):
            return None
        return found_propensities(
            lambda: feature.decode(example)[:steps], steps, self.action, notes, feature.key
        )

    def _has_flag(self, example: Example, count: int, name: str, *, at_step: int) -> bool:
        """Returns whether the flag is set at that one of the `count` steps. Refuses it at any other."""
        feature = self.features.get((name,))
        if feature is None:
            return False
        flagged_steps = np.flatnonzero(flags(feature.decode(example, count), feature.key))
        for step in flagged_steps:
            if step != at_step:
                raise Unreadable(f"step {step} of {count} has {name} set, inside the episode.")
        return len(flagged_steps) > 0

    def _last_is_transition(self, has_reward: bool) -> bool:
        """Returns whether an episode's last step holds a real action, and not only the final observation."""
        if self.last_step != "auto" or not has_reward:
            return self.last_step == "transition"
        if not self.is_atari:
            raise Unreadable(_REWARD_AT_END)
        return True

    def _episode_id(self, example: Example, position: int) -> int | str:
        """Returns the stored id, or the position for other writers, whose `episode_id` need not be unique."""
        if not self.has_sidecar:
            return position
        text: str = stored_values(example, "episode_id")[0].decode(errors="surrogateescape")
        return int(text) if stored_values(example, "numeric_id")[0] else text
