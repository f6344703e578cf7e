"""Writes episodes as an RLDS dataset that `tfds.builder_from_directory` opens."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from hvd_rl.atomic import staged
from hvd_rl.datasets.codecs.example_proto import example_class
from hvd_rl.datasets.codecs.records import write_record
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.formats.rlds_features import (
    SIDECAR,
    SIDECAR_VERSION,
    StepFeature,
    features_json,
    observation_path,
)
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.values import checked_episode
from hvd_rl.errors import InputError
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec

_NAME = "hvd_rl"
_SHARD_BYTES = 64 << 20
_RECORD_LIMIT_BYTES = 2**31 - 2**20  # protobuf's limit for one message
_EPISODE_FIELDS = {"episode_id": "string", "numeric_id": "bool", "lead": "int64"}
_STEP_FIELDS = {
    "reward": "float32",
    "discount": "float32",
    "is_first": "bool",
    "is_last": "bool",
    "is_terminal": "bool",
}


def write_rlds(
    out: Path, episodes: Iterable[Episode], task: TaskSpec, *, frame_stack: int | None = None
) -> None:
    """Write one episode at a time. `out` must be new or empty, and appears only when all is written."""
    _write(out, episodes, task.observation, task.action, task.masked, frame_stack)


def convert_to_rlds(out: Path, dataset: Dataset, episodes: Iterable[Episode]) -> None:
    """The same for a dataset's episodes. Actions that the source does not state stay unstated."""
    _write(out, episodes, dataset.observation_spec, dataset.action_spec, dataset.masked, dataset.frame_stack)


def _write(
    out: Path,
    episodes: Iterable[Episode],
    spec: ObservationSpec,
    action: ActionSpec | None,
    masked: bool,
    frame_stack: int | None,
) -> None:
    with reading(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise Unreadable("already exists. Give a new or empty folder.")
    features = [_observation_feature(field) for field in spec.fields]
    features.append(
        StepFeature(
            ("action",), action.shape if action else (), "float32" if action and action.low else "int64"
        )
    )
    features += [StepFeature((name,), (), dtype) for name, dtype in _STEP_FIELDS.items()]
    if masked and action:
        features.append(StepFeature(("action_mask",), (action.count,), "bool"))

    def records() -> Iterator[bytes]:
        for episode in episodes:
            with reading(f"{out}: episode {episode.id}"):
                if len(episode):
                    yield _encode(checked_episode(episode, spec, action), features)

    with staged(out) as draft:
        draft.mkdir()
        lengths, size = _write_shards(draft, records())
        if not lengths:
            raise InputError(f"{out}: there are no episodes to write.")
        split = {
            "name": "train",
            "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
            "numBytes": str(size),
            "shardLengths": [str(length) for length in lengths],
        }
        documents = {
            "dataset_info.json": {
                "name": _NAME,
                "version": "1.0.0",
                "fileFormat": "tfrecord",
                "splits": [split],
            },
            "features.json": features_json(features, _EPISODE_FIELDS),
            SIDECAR: {
                "version": SIDECAR_VERSION,
                "observation": spec.to_json(),
                "action": action and action.to_json(),
                "masked": masked,
                "frame_stack": frame_stack,
            },
        }
        for name, document in documents.items():
            (draft / name).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def _observation_feature(field: Field) -> StepFeature:
    encoding = "none"
    if field.dtype == "uint8" and len(field.shape) == 3 and field.shape[2] in (1, 3):
        encoding = "image"
    elif field.dtype in ("uint8", "bool") and math.prod(field.shape) >= 64:
        encoding = "zlib"
    elif field.dtype in ("float64", "uint64"):  # an Example's own lists would round these
        encoding = "bytes"
    return StepFeature(observation_path(field.path), field.shape, field.dtype, encoding)


def _encode(episode: Episode, features: list[StepFeature]) -> bytes:
    """T actions make T + 1 steps, the last of which holds only its observation."""
    steps = np.arange(len(episode.actions) + 1)
    last = steps == steps[-1]
    columns = [
        *episode.observations,
        np.concatenate([episode.actions, np.zeros_like(episode.actions[:1])]),
        np.append(episode.rewards, np.float32(0)),
        (steps < steps[-1] - episode.terminated).astype(np.float32),
        steps == 0,
        last & (episode.terminated or episode.truncated),
        last & episode.terminated,
    ]
    if len(features) > len(columns):
        legal = episode.masks
        columns.append(np.ones((len(steps), *features[-1].shape), bool) if legal is None else legal)
    example = example_class()()
    for feature, column in zip(features, columns, strict=True):
        feature.encode(example, column)
    scalars = example.features.feature
    scalars["episode_id"].bytes_list.value.append(str(episode.id).encode(errors="surrogateescape"))
    scalars["numeric_id"].int64_list.value.append(int(not isinstance(episode.id, str)))
    scalars["lead"].int64_list.value.append(episode.lead)
    if example.ByteSize() > _RECORD_LIMIT_BYTES:
        raise Unreadable("takes more than 2 GB, which is the most that an RLDS episode can hold.")
    payload: bytes = example.SerializeToString(deterministic=True)
    return payload


def _write_shards(folder: Path, records: Iterator[bytes]) -> tuple[list[int], int]:
    """The number of episodes in each shard, and the bytes of all."""
    lengths: list[int] = []
    size = 0
    for first in records:
        with (folder / str(len(lengths))).open("wb") as stream:
            lengths.append(0)
            for record in chain([first], records):
                write_record(stream, record)
                lengths[-1] += 1
                size += len(record)
                if stream.tell() >= _SHARD_BYTES:
                    break
    for number in range(len(lengths)):
        (folder / str(number)).rename(folder / f"{_NAME}-train.tfrecord-{number:05}-of-{len(lengths):05}")
    return lengths, size
