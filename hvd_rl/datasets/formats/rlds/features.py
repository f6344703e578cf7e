"""Parses TFDS's `features.json`, and decodes and encodes the values that it describes inside a `tf.train.Example`."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

from hvd_rl.datasets.codecs.images import decode_frames, encode_png, frame_shape
from hvd_rl.datasets.guards import Unreadable, require_memory

# The file beside TFDS's own that keeps what they cannot say: the exact spaces, and the frame stack.
SIDECAR = "hvd_rl.json"
SIDECAR_VERSION = 1
PROPENSITY = "propensity"  # the step's field for the probability of its action


@dataclass(frozen=True)
class StepFeature:
    """One array of a step. An Example holds its values for all steps of an episode in one flat list."""

    path: tuple[str, ...]  # below `steps`
    shape: tuple[int, ...]
    dtype: str
    encoding: str = "none"  # or bytes, zlib, image; else the name of a kind that cannot be read

    @property
    def key(self) -> str:
        return "/".join(["steps", *self.path])

    @property
    def readable(self) -> bool:
        return self.encoding in ("none", "bytes", "zlib", "image")

    def decode(self, example: Example, steps: int | None = None) -> np.ndarray:
        """Returns the episode's values as [steps, *shape]. Without `steps`, the list's length gives their number."""
        values = stored_values(example, self.key)
        values_per_step = math.prod(self.shape) if self.encoding == "none" else 1
        if steps is None:
            steps = len(values) // values_per_step
        if len(values) != steps * values_per_step:
            raise Unreadable(
                f"{self.key} holds {len(values)} values; {steps} steps need {steps * values_per_step}."
            )
        if self.encoding == "image":
            return decode_frames(values, self.shape, self.dtype, self.key)
        if self.encoding != "none":
            return self._decode_bytes(values)
        if len(values) and isinstance(values[0], bytes):
            raise Unreadable(f"{self.key} holds bytes, but features.json declares numbers.")
        return np.array(values).reshape(steps, *self.shape)

    def _decode_bytes(self, values: Sequence[bytes]) -> np.ndarray:
        dtype = np.dtype(self.dtype).newbyteorder("<")
        require_memory(self.key, (len(values), *self.shape), dtype.itemsize)
        step_bytes = math.prod(self.shape) * dtype.itemsize
        joined = bytearray()
        for step, data in enumerate(values):
            if self.encoding == "zlib":
                data = zlib.decompressobj().decompress(data, step_bytes + 1)
            if len(data) != step_bytes:
                raise Unreadable(f"step {step}: {self.key} is not {self.dtype}{list(self.shape)}.")
            joined += data
        return np.frombuffer(joined, dtype).reshape(len(values), *self.shape)

    def encode(self, example: Example, values: np.ndarray) -> None:
        """Adds an episode's values, [steps, *shape], to the example."""
        feature = example.features.feature[self.key]
        if self.encoding == "image":
            feature.bytes_list.value.extend(map(encode_png, values))
        elif self.encoding != "none":
            little_endian = values.astype(np.dtype(self.dtype).newbyteorder("<"), copy=False)
            rows = (row.tobytes() for row in little_endian)
            feature.bytes_list.value.extend(map(zlib.compress, rows) if self.encoding == "zlib" else rows)
        elif values.dtype.kind == "f":
            feature.float_list.value.extend(values.ravel().tolist())
        else:
            feature.int64_list.value.extend(values.ravel().astype(np.int64).tolist())

    @property
    def has_open_size(self) -> bool:
        """Whether this is an image that does not state its size, as TFDS allows."""
        return self.encoding == "image" and min(self.shape) < 1

    def with_shape_from(self, example: Example) -> "StepFeature":
        """Returns the feature with the sizes that it leaves open taken from the example's first frame."""
        if not self.has_open_size:
            return self
        actual_shape = frame_shape(stored_values(example, self.key)[0], self.key)
        sizes = zip(self.shape, actual_shape, strict=False)
        return replace(self, shape=tuple(stated if stated > 0 else actual for stated, actual in sizes))


def stored_values(example: Example, key: str) -> Any:
    """Returns the example's list of bytes, floats or integers for `key`. It is empty if there is none."""
    features = example.features.feature
    kind = features[key].WhichOneof("kind") if key in features else None
    return getattr(features[key], kind).value if kind else []


def step_features(description: dict[str, Any]) -> list[StepFeature]:
    """Returns the arrays of one step that `features.json` describes, with keys sorted at every level."""
    steps = description.get("featuresDict", {}).get("features", {}).get("steps", {})
    if "featuresDict" not in steps.get("sequence", {}).get("feature", {}):
        raise Unreadable("describes no sequence of `steps`, so this TFDS dataset is not in the RLDS format.")
    return list(_leaves(steps["sequence"]["feature"], ()))


def _leaves(node: dict[str, Any], path: tuple[str, ...]) -> Iterator[StepFeature]:
    if "featuresDict" in node:
        for key, child in sorted(node["featuresDict"].get("features", {}).items()):
            yield from _leaves(child, (*path, key))
    elif "classLabel" in node:
        yield StepFeature(path, (), "int64")
    elif array := node.get("tensor") or node.get("image"):
        shape = tuple(int(size) for size in array.get("shape", {}).get("dimensions", []))
        encoding = "image" if "image" in node else array.get("encoding", "none").lower()
        if array["dtype"] in ("string", "str", "object"):
            encoding = "text"
        yield StepFeature(path, shape, array["dtype"], encoding)
    else:
        unreadable_kind = next((key for key in node if key != "pythonClassName"), "unknown")
        yield StepFeature(path, (), "", unreadable_kind)


def observation_path(path: tuple[str | int, ...]) -> tuple[str, ...]:
    """Returns where a field is stored. TFDS has no tuples, and reads a slash in a key as a level of nesting."""
    return ("observation", *(str(key).replace("%", "%25").replace("/", "%2F") for key in path))


def action_path(path: tuple[str | int, ...]) -> tuple[str, ...]:
    """Returns where an action is stored, or the part of one at this path."""
    return ("action", *observation_path(path)[1:])
