"""Observation and action spaces as plain data, so that a policy or a dataset needs no env to describe them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from hvd_rl.errors import InputError
from hvd_rl.specs.layouts import Layout, is_ambiguous, layout_of

# An observation, flattened: one array per field of its spec, in the spec's order.
Leaves = tuple[np.ndarray, ...]
_NO_BOUND = 1e30  # envs often write the largest float for infinity


@dataclass(frozen=True)
class Field:
    """One array of an observation, or an action."""

    path: tuple[str | int, ...]  # Dict keys and Tuple positions that lead to it; empty for a lone array
    shape: tuple[int, ...]
    dtype: str
    # Discrete and MultiDiscrete only, one entry per element: how many values it has, and the first.
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    # uint8 only: the value that is scaled to 1.
    high: int = 255
    # Set only where a stored policy reads the array otherwise than its shape suggests.
    stored_layout: Layout | None = None

    @property
    def name(self) -> str:
        return "/".join(["observation", *map(str, self.path)])

    @property
    def layout(self) -> Layout:
        return self.stored_layout or ("none" if self.counts else layout_of(self.shape))

    @property
    def image_sides(self) -> tuple[int, ...]:
        """Height and width; empty for an array that is no image."""
        axes = self.layout.replace("(FW)", "W")
        return () if axes == "none" else (self.shape[axes.index("H")], self.shape[axes.index("W")])

    @property
    def layout_warning(self) -> str | None:
        """For an image whose channels might as well be at the other end."""
        minatar = (self.shape, self.dtype) == ((10, 10, 10), "bool")  # a cube whose order is known
        if self.counts or minatar or not is_ambiguous(self.shape):
            return None
        (height, width), end = self.image_sides, "first" if self.layout.endswith("CHW") else "last"
        return (
            f"{self.name} has the shape {list(self.shape)}, whose channels could be first or last. It is read "
            f"as {height} x {width} with channels {end}. If that is wrong, transpose it, or set agent.network "
            "to mlp or to a network of your own."
        )

    def with_layout(self, layout: Layout) -> "Field":
        usual = replace(self, stored_layout=None)
        return usual if self.counts or layout == usual.layout else replace(self, stored_layout=layout)

    @property
    def _frame_axis(self) -> int:
        if self.layout in ("CHW", "FHWC", "FCHW"):
            return 0
        return 2 if len(self.shape) == 3 else len(self.shape)

    def stacked_shape(self, frames: int) -> tuple[int, ...]:
        """Frames join an image's channels or its own frames, wherever those are, or else form a new last axis."""
        if frames == 1:
            return self.shape
        axis, shape = self._frame_axis, self.shape
        return (*shape[:axis], frames * (*shape, 1)[axis], *shape[axis + 1 :])

    def join_frames(self, frames: Any, library: Any = np) -> Any:
        """[batch, frames, *shape] to [batch, *stacked_shape], oldest first, in NumPy or TensorFlow."""
        count = frames.shape[1]
        if count > 1 and self._frame_axis:
            axes = list(range(2, 2 + len(self.shape)))
            axes.insert(self._frame_axis, 1)
            frames = library.transpose(frames, [0, *axes])
        return library.reshape(frames, (-1, *self.stacked_shape(count)))

    def newest_frame(self, stacked: Any, frames: int) -> Any:
        """The values of the last frame of [batch, *stacked_shape], in NumPy or TensorFlow."""
        if frames == 1:
            return stacked
        axis = self._frame_axis
        return stacked[(*[slice(None)] * (axis + 1), slice(-(*self.shape, 1)[axis], None))]


@dataclass(frozen=True)
class Feature:
    """A table column inside an observation vector: one number, or one 0/1 element per category.

    All of its elements are NaN where the value is missing, or is a category that is not listed.
    """

    name: str
    categories: tuple[str, ...] = ()
    nullable: bool = False  # the log lacked some values, so the network is told when one is missing

    @property
    def width(self) -> int:
        return len(self.categories) or 1

    @property
    def element_names(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories] or [self.name]


@dataclass(frozen=True)
class ObservationSpec:
    """The arrays of one unstacked observation. Dict keys are sorted, so their order never matters."""

    fields: tuple[Field, ...]
    features: tuple[Feature, ...] = ()  # set when the observation is one vector made from a table's row

    def flatten(self, observation: Any) -> Leaves:
        """The arrays of a nested observation, as they are: neither copied, cast nor checked for shape."""
        leaves = []
        for field in self.fields:
            value = observation
            try:
                for key in field.path:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                raise InputError(f"{field.name} is missing from the observation.") from None
            leaves.append(np.asarray(value))
        return tuple(leaves)

    def nest(self, leaves: Sequence[Any]) -> Any:
        """The inverse of `flatten`: dicts and tuples around the given values."""
        return _nest([(field.path, leaf) for field, leaf in zip(self.fields, leaves, strict=True)])

    def join_frames(self, frames: Sequence[Any], library: Any = np) -> Any:
        """The nested, stacked observations that a policy takes, from each field's separate frames."""
        pairs = zip(self.fields, frames, strict=True)
        return self.nest([field.join_frames(leaf, library) for field, leaf in pairs])

    def read_as(self, stored: "ObservationSpec") -> "ObservationSpec":
        """With the layouts that a stored policy has for the same arrays."""
        layouts = {(field.path, field.shape): field.layout for field in stored.fields}
        fields = (f.with_layout(layouts.get((f.path, f.shape), f.layout)) for f in self.fields)
        return replace(self, fields=tuple(fields))

    def describe(self) -> str:
        return ", ".join(f"{field.name} {field.dtype}{list(field.shape)}" for field in self.fields)

    def to_json(self) -> dict[str, Any]:
        """Without layouts: they are a policy's reading, and no property of the data."""
        data = asdict(self)
        for field in data["fields"]:
            del field["stored_layout"]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ObservationSpec":
        return cls(
            tuple(Field(**_with_tuples(field)) for field in data["fields"]),
            tuple(Feature(**_with_tuples(feature)) for feature in data["features"]),
        )


@dataclass(frozen=True)
class ActionSpec:
    """`count` discrete actions. Networks see indices from 0; envs and datasets see `start` + index.

    Any other action is a flat vector to networks, and `count` is the width of their output. MultiBinary and
    integer Box actions are MultiDiscrete ones of another dtype.
    """

    count: int
    start: int = 0
    labels: tuple[str, ...] = ()  # a table's text actions, by index
    shape: tuple[int, ...] = ()  # MultiDiscrete and Box, as the env has it
    counts: tuple[int, ...] = ()  # MultiDiscrete, one entry per element
    starts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()  # Box, one entry per element
    high: tuple[float, ...] = ()
    # The env's own, if it is known. Weights do not depend on it, so it does not tell two tasks apart.
    dtype: str | None = dataclasses.field(default=None, compare=False)
    numbers: tuple[int, ...] = ()  # a table's numbered actions by index, rising, if they skip some numbers

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", tuple(-math.inf if end < -_NO_BOUND else end for end in self.low))
        object.__setattr__(self, "high", tuple(math.inf if end > _NO_BOUND else end for end in self.high))

    @property
    def discrete(self) -> bool:
        return not (self.counts or self.low)

    @property
    def continuous(self) -> bool:
        return bool(self.low)

    @property
    def field(self) -> Field:
        """An action as networks and the store have it."""
        shape = () if self.discrete else (len(self.counts or self.low),)
        return Field((), shape, "float32" if self.low else "int32")

    @property
    def names(self) -> list[str]:
        """Of discrete actions, by index."""
        return list(map(str, self.labels or self.numbers or range(self.start, self.start + self.count)))

    def includes(self, actions: np.ndarray) -> np.ndarray:
        """Which of a log's discrete actions are among these."""
        if self.numbers:
            return np.isin(actions, self.numbers)
        return (actions >= self.start) & (actions < self.start + self.count)

    @property
    def own_dtype(self) -> str:
        return self.dtype or ("float32" if self.low else "int64")

    @functools.cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """A Box's `low` and `high` in `own_dtype`, rounded towards each other where that cannot hold them."""
        with np.errstate(over="ignore"):
            low, high = np.array([self.low, self.high]).astype(self.own_dtype)
            np.nextafter(low, high, out=low, where=low < self.low)
            np.nextafter(high, low, out=high, where=high > self.high)
        return low, high

    @property
    def open_sides(self) -> np.ndarray:
        """[2, elements]: where a Box has no low, and no high bound."""
        return np.isinf([self.low, self.high])

    @property
    def finite_bounds(self) -> np.ndarray:
        """[2, elements]. An unbounded side of a Box counts as 2 from the other, or 1 from 0."""
        bounds = np.array([self.low, self.high])
        beside = np.where(self.open_sides[::-1], [[-1], [1]], bounds[::-1] + np.array([[-2], [2]]))
        return np.where(self.open_sides, beside, bounds)

    def stored_values(self, actions: np.ndarray) -> np.ndarray:
        """A batch of the env's or the log's own actions, in the form of `field`."""
        field = self.field
        if self.numbers:
            return np.searchsorted(self.numbers, actions.ravel()).astype(field.dtype)
        return (actions.reshape(-1, *field.shape) - np.array(self.starts or self.start)).astype(field.dtype)

    def env_values(self, actions: np.ndarray) -> np.ndarray:
        """What the env or the log calls this batch of actions."""
        if self.labels or self.numbers:
            return np.asarray(self.labels or self.numbers)[actions]
        if self.low:
            values = np.clip(actions, *self.bounds)
        else:
            values = actions.astype(np.int64) + np.array(self.starts or self.start)
        values = values.astype(self.own_dtype, copy=False)
        return values if self.discrete else values.reshape(-1, *self.shape)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ActionSpec":
        return cls(**_with_tuples(data))


@dataclass(frozen=True)
class TaskSpec:
    """What a policy sees and does."""

    observation: ObservationSpec
    action: ActionSpec
    masked: bool = False  # each observation comes with the set of legal actions
    allowed_column: str = dataclasses.field(default="", compare=False)  # the table's that listed them
    # For a policy with memory, what arranged its table: the columns `episode` and `step` or `time`, and `first_step`.
    row_order: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    def read_as(self, stored: "TaskSpec") -> "TaskSpec":
        """This task for a run that resumes or starts from `stored`, whose weights fix how images are read."""
        return replace(self, observation=self.observation.read_as(stored.observation))

    def to_json(self) -> dict[str, Any]:
        layouts = [field.layout for field in self.observation.fields]
        return asdict(self) | {"observation": self.observation.to_json(), "layouts": layouts}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TaskSpec":
        observation = ObservationSpec.from_json(data["observation"])
        fields = tuple(map(Field.with_layout, observation.fields, data["layouts"]))
        return cls(
            replace(observation, fields=fields),
            ActionSpec.from_json(data["action"]),
            data["masked"],
            data["allowed_column"],
            data["row_order"],
        )


def _with_tuples(data: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}


def _nest(items: list[tuple[tuple[str | int, ...], Any]]) -> Any:
    if not items[0][0]:
        return items[0][1]
    children: dict[str | int, list[Any]] = {}
    for path, leaf in items:
        children.setdefault(path[0], []).append((path[1:], leaf))
    if isinstance(items[0][0][0], int):
        # A position whose arrays were all left out stays, empty, so that the others keep their numbers.
        positions = range(int(max(children)) + 1)
        return tuple(_nest(children[at]) if at in children else () for at in positions)
    return {key: _nest(child) for key, child in children.items()}
