"""What learners and acting ranks send each other, as bytes that cannot run code."""

import enum
import io
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.specs.rows import Rows

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_ENV = " env"  # a field beside the rows' columns, none of which can have this name


class Order(enum.StrEnum):
    START = "start"  # the envs, with the run's settings
    DESCRIBE = "describe"  # the envs' spaces
    BUILD = "build"  # the network
    COLLECT = "collect"  # a round's steps
    PLAY = "play"  # the evaluation episodes
    INPUTS = "inputs"  # the digests of the files that the envs read
    END = "end"


class Report(NamedTuple):
    """What an acting rank tells the first learner with each round's rows, and after an evaluation."""

    episodes: list[Any]
    seconds: float
    warnings: list[str]  # that are new
    restarts: int


def joined(head: Any, body: bytes = b"") -> bytes:
    """Returns a message: a line of JSON, and then bytes."""
    return json.dumps(head).encode() + b"\n" + body


def parted(message: bytes) -> tuple[Any, memoryview]:
    end = message.index(b"\n")
    return json.loads(message[:end]), memoryview(message)[end + 1 :]


def rows_as_bytes(env_ids: np.ndarray, rows: Rows, envs: range) -> bytes:
    """Returns the rows of `envs` as one `.npy` array of records. They are sorted by env."""
    start, stop = np.searchsorted(env_ids, [envs.start, envs.stop])
    if start == stop:
        return b""
    columns = {_ENV: env_ids, **rows}
    fields = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    records = np.empty(stop - start, fields)
    for name, column in columns.items():
        records[name] = column[start:stop]
    stream = io.BytesIO()
    np.save(stream, records, allow_pickle=False)
    return stream.getvalue()


def rows_from_bytes(parts: Sequence[memoryview]) -> tuple[np.ndarray, Rows]:
    """Returns each row's env, and the rows of all parts in their order."""
    arrays = [np.load(io.BytesIO(part), allow_pickle=False) for part in parts if part]
    if not arrays:
        return np.zeros(0, np.int64), {}
    rows = {name: np.concatenate([array[name] for array in arrays]) for name in arrays[0].dtype.names}
    return rows.pop(_ENV), rows


class FlatWeights:
    """Reads and writes all of a network's weights at once, so that they leave a GPU in one download."""

    def __init__(self, network: "Network") -> None:
        self._by_dtype: dict[str, list[Any]] = {}
        for weight in network.weights:
            self._by_dtype.setdefault(weight.dtype, []).append(weight.value)
        self._flatten = tf.function(self._flattened, autograph=False)
        self._assign = tf.function(self._assign_flat, autograph=False)

    def read(self) -> bytes:
        return b"".join(flat.numpy().tobytes() for flat in self._flatten())

    def write(self, data: memoryview) -> memoryview:
        """Returns what follows the weights in `data`."""
        flats = []
        for dtype, weights in self._by_dtype.items():
            flat = np.frombuffer(data, tf.as_dtype(dtype).as_numpy_dtype, sum(_sizes(weights)))
            data = data[flat.nbytes :]
            flats.append(flat)
        self._assign([tf.constant(flat) for flat in flats])
        return data

    def _flattened(self) -> list["tf.Tensor"]:
        return [
            tf.concat([tf.reshape(weight, [-1]) for weight in weights], 0)
            for weights in self._by_dtype.values()
        ]

    def _assign_flat(self, flats: list["tf.Tensor"]) -> None:
        for flat, weights in zip(flats, self._by_dtype.values(), strict=True):
            for weight, part in zip(weights, tf.split(flat, _sizes(weights)), strict=True):
                weight.assign(tf.reshape(part, weight.shape))


def _sizes(weights: Sequence[Any]) -> list[int]:
    return [math.prod(weight.shape) for weight in weights]
