"""Writes episodes as an RLDS dataset that `tfds.builder_from_directory` opens."""

import math
import stat
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

from hvd_rl.atomic import staged, write_json
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.formats.rlds.features import (
    PROPENSITY,
    SIDECAR,
    SIDECAR_VERSION,
    StepFeature,
    action_path,
    observation_path,
)
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.values import MASK_KEY, checked_episode
from hvd_rl.errors import InputError
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

_NAME = "hvd_rl"
_SHARD_BYTES = 64 << 20
_RECORD_LIMIT_BYTES = 2**31 - 2**20  # protobuf's limit for one message
_EPISODE_FIELDS = {"episode_id": np.str_, "numeric_id": np.bool_, "lead": np.int64}
_STEP_FEATURES = [
    StepFeature(("reward",), (), "float32"),
    StepFeature(("discount",), (), "float32"),
    StepFeature(("is_first",), (), "bool"),
    StepFeature(("is_last",), (), "bool"),
    StepFeature(("is_terminal",), (), "bool"),
]


def write_rlds(
    out: Path, episodes: Iterable[Episode], task: TaskSpec | Dataset, *, frame_stack: int | None = None
) -> None:
    """Writes one episode at a time. `out` must be new or empty, and appears only when all is written.

    The copy of a dataset that not everyone may read is for its owner alone.
    """
    with reading(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise Unreadable("already exists. Give a new or empty folder.")
    spec = task.observation if isinstance(task, TaskSpec) else task.observation_spec
    action = task.action if isinstance(task, TaskSpec) else task.action_spec
    features = [*map(_observation_feature, spec.fields), *_action_features(action), *_STEP_FEATURES]
    if task.masked and action:
        features.append(StepFeature((MASK_KEY,), (action.count,), "bool"))
    sidecar = {
        "version": SIDECAR_VERSION,
        "observation": spec.to_json(),
        "action": action.to_json() if action else None,
        "masked": task.masked,
    }
    if isinstance(task, Dataset) and task.box and task.actions_normalized is not None:
        sidecar["actions_normalized"] = task.actions_normalized
    sidecar["frame_stack"] = frame_stack

    def records() -> Iterator[bytes]:
        for number, episode in enumerate(filter(len, episodes)):
            if number == 0 and episode.propensities is not None:  # they are of use only if all have them
                features.append(StepFeature((PROPENSITY,), (), "float32"))
            with reading(f"{out}: episode {episode.id}"):
                yield _encode(checked_episode(episode, spec, action), spec, action, features)

    with staged(out) as draft:
        is_private = isinstance(task, Dataset) and not all(map(_is_public, task.files))
        draft.mkdir(mode=0o700 if is_private else 0o777)
        shard_lengths, total_bytes = _write_shards(draft, records())
        if not shard_lengths:
            raise InputError(f"{out}: there are no episodes to write.")
        write_json(draft / "dataset_info.json", _dataset_info(shard_lengths, total_bytes))
        write_json(draft / SIDECAR, sidecar)
        _tfds_features(features).save_config(draft)
        if is_private:
            for file in draft.iterdir():
                file.chmod(0o600)


def _is_public(file: Path) -> bool:
    return file.exists() and bool(file.stat().st_mode & stat.S_IROTH)


def _dataset_info(shard_lengths: list[int], total_bytes: int) -> dict[str, object]:
    split = {
        "name": "train",
        "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
        "numBytes": str(total_bytes),
        "shardLengths": [str(length) for length in shard_lengths],
    }
    return {"name": _NAME, "version": "1.0.0", "fileFormat": "tfrecord", "splits": [split]}


def _tfds_features(features: list[StepFeature]) -> tfds.features.FeaturesDict:
    """Returns TFDS's own description of an episode whose steps have these features."""
    fields = tuple(Field(feature.path, feature.shape, feature.dtype) for feature in features)
    step = ObservationSpec(fields).nest([_tfds_feature(feature) for feature in features])
    return tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step), **_EPISODE_FIELDS})


def _tfds_feature(feature: StepFeature) -> tfds.features.FeatureConnector:
    if feature.encoding == "image":
        return tfds.features.Image(shape=feature.shape, encoding_format="png")
    dtype = np.dtype(feature.dtype).type
    return tfds.features.Tensor(shape=feature.shape, dtype=dtype, encoding=feature.encoding)


def _action_features(action: ActionSpec | None) -> list[StepFeature]:
    """Returns a feature for the action, or one for each part of a composite one."""
    if action is None:
        return [StepFeature(action_path(()), (), "int64")]
    return [
        StepFeature(action_path(path), spec.shape, "float32" if spec.low else "int64")
        for path, spec in action.parts or [((), action)]
    ]


def _action_columns(episode: Episode, action: ActionSpec | None) -> dict[tuple[str, ...], np.ndarray]:
    actions = np.concatenate([episode.actions, np.zeros_like(episode.actions[:1])])
    if not (action and action.parts):
        return {action_path(()): actions}
    by_part = zip(_action_features(action), action.places, strict=True)
    return {feature.path: actions[:, place].astype(feature.dtype) for feature, place in by_part}


def _observation_feature(field: Field) -> StepFeature:
    encoding = "none"
    if field.dtype == "uint8" and len(field.shape) == 3 and field.shape[2] in (1, 3):
        encoding = "image"
    elif field.dtype in ("uint8", "bool") and math.prod(field.shape) >= 64:
        encoding = "zlib"
    elif field.dtype in ("float64", "uint64"):  # an Example's own lists would round these
        encoding = "bytes"
    return StepFeature(observation_path(field.path), field.shape, field.dtype, encoding)


def _step_columns(episode: Episode, spec: ObservationSpec) -> dict[tuple[str, ...], np.ndarray]:
    """Returns the episode's arrays by path. T actions make T + 1 steps, the last of which is only an observation."""
    steps = np.arange(len(episode.actions) + 1)
    is_last = steps == steps[-1]
    discount = np.ones(len(steps), np.float32)
    discount[-2 if episode.terminated else -1 :] = 0
    propensities = np.zeros(len(episode.actions)) if episode.propensities is None else episode.propensities
    paths = [observation_path(field.path) for field in spec.fields]
    return dict(zip(paths, episode.observations, strict=True)) | {
        ("reward",): np.append(episode.rewards, np.float32(0)),
        ("discount",): discount,
        ("is_first",): steps == 0,
        ("is_last",): is_last & (episode.terminated or episode.truncated),
        ("is_terminal",): is_last & episode.terminated,
        (PROPENSITY,): np.append(propensities, 0.0),
    }


def _encode(
    episode: Episode, spec: ObservationSpec, action: ActionSpec | None, features: list[StepFeature]
) -> bytes:
    """Returns the episode as a serialized Example."""
    columns = _step_columns(episode, spec) | _action_columns(episode, action)
    example = Example()
    for feature in features:
        if feature.path != (MASK_KEY,):
            feature.encode(example, columns[feature.path])
        elif episode.masks is None:
            feature.encode(example, np.ones((len(episode.actions) + 1, *feature.shape), bool))
        else:
            feature.encode(example, episode.masks)
    scalars = example.features.feature
    scalars["episode_id"].bytes_list.value.append(str(episode.id).encode(errors="surrogateescape"))
    scalars["numeric_id"].int64_list.value.append(int(not isinstance(episode.id, str)))
    scalars["lead"].int64_list.value.append(episode.lead)
    if example.ByteSize() > _RECORD_LIMIT_BYTES:
        raise Unreadable("takes more than 2 GB, which is the most that an RLDS episode can hold.")
    payload: bytes = example.SerializeToString(deterministic=True)
    return payload


def _write_shards(folder: Path, records: Iterator[bytes]) -> tuple[list[int], int]:
    """Writes the records. Returns the number of episodes in each shard, and the bytes of all."""
    tf = import_tensorflow()
    lengths: list[int] = []
    total_bytes = 0
    try:
        # The inner loop draws from the same iterator, so each turn of this one begins a shard.
        for first_record in records:
            with tf.io.TFRecordWriter(bytes(folder / str(len(lengths)))) as writer:
                lengths.append(0)
                full_at = total_bytes + _SHARD_BYTES
                for record in chain([first_record], records):
                    writer.write(record)
                    lengths[-1] += 1
                    total_bytes += len(record)
                    if total_bytes >= full_at:
                        break
    except tf.errors.OpError as error:
        _, _, cause = error.message.rpartition("; ")
        raise OSError(cause) from None
    # A shard's name holds the number of shards, which is known only now.
    for number in range(len(lengths)):
        (folder / str(number)).rename(folder / f"{_NAME}-train.tfrecord-{number:05}-of-{len(lengths):05}")
    return lengths, total_bytes
