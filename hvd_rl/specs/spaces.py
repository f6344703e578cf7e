"""Observation and action spaces as plain data, so that a policy or a dataset needs no env to describe them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.errors import InputError
from hvd_rl.specs.layouts import Layout, is_ambiguous, layout_of

# An observation, flattened: one array per field of its spec, in the spec's order.
Leaves = tuple[np.ndarray, ...]
# The Dict keys and Tuple positions that lead to an array of an observation. It is empty for a lone array.
FieldPath = tuple[str | int, ...]

_NO_BOUND = 1e30  # envs often write the largest float for infinity


@dataclass(frozen=True)
class Field:
    """One array of an observation, or an action."""

    path: FieldPath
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
        """The name of its column in rows, such as `observation/position`."""
        return "/".join(["observation", *map(str, self.path)])

    @property
    def layout(self) -> Layout:
        if self.stored_layout:
            return self.stored_layout
        return "none" if self.counts else layout_of(self.shape)

    @property
    def image_sides(self) -> tuple[int, ...]:
        """The height and width, or an empty tuple if the array is not an image."""
        if self.layout == "none":
            return ()
        axes = self.layout.replace("(FW)", "W")
        return self.shape[axes.index("H")], self.shape[axes.index("W")]

    @property
    def layout_warning(self) -> str | None:
        """A warning, if this is an image whose channels might as well be at the other end."""
        is_minatar = self.shape == (10, 10, 10) and self.dtype == "bool"  # a cube whose order is known
        if self.counts or is_minatar or not is_ambiguous(self.shape):
            return None
        height, width = self.image_sides
        end = "first" if self.layout.endswith("CHW") else "last"
        return (
            f"{self.name} has the shape {list(self.shape)}, whose channels could be first or last. It is read "
            f"as {height} x {width} with channels {end}. If that is wrong, transpose it, or set agent.network "
            "to mlp or to a network of your own."
        )

    def with_layout(self, layout: Layout) -> "Field":
        """Returns this field, read in `layout`. That is stored only if the shape alone would suggest another."""
        inferred = replace(self, stored_layout=None)
        if self.counts or layout == inferred.layout:
            return inferred
        return replace(self, stored_layout=layout)

    @property
    def _frame_axis(self) -> int:
        """The axis along which frames are stacked: an image's own frames or its channels, or else a new last axis."""
        if self.layout in ("CHW", "FHWC", "FCHW"):
            return 0
        return 2 if len(self.shape) == 3 else len(self.shape)

    @property
    def _frame_length(self) -> int:
        """The length of one frame along `_frame_axis`."""
        axis = self._frame_axis
        return self.shape[axis] if axis < len(self.shape) else 1

    def stacked_shape(self, frames: int) -> tuple[int, ...]:
        """Returns the shape of a stack of this many frames."""
        if frames == 1:
            return self.shape
        axis = self._frame_axis
        return (*self.shape[:axis], frames * self._frame_length, *self.shape[axis + 1 :])

    def join_frames(self, frames: Any, library: ModuleType = np) -> Any:
        """Stacks [batch, frames, *shape], oldest first, as [batch, *stacked_shape]. `library` may be TensorFlow."""
        frame_count = frames.shape[1]
        if frame_count > 1 and self._frame_axis > 0:
            # The axis of frames moves to just before the axis that it joins.
            axes = list(range(2, 2 + len(self.shape)))
            axes.insert(self._frame_axis, 1)
            frames = library.transpose(frames, [0, *axes])
        return library.reshape(frames, (-1, *self.stacked_shape(frame_count)))

    def newest_frame(self, stacked: Any, frames: int) -> Any:
        """Returns the values of the last frame of [batch, *stacked_shape], which is an array or a tensor."""
        if frames == 1:
            return stacked
        earlier_axes = (slice(None),) * (1 + self._frame_axis)  # the batch's included
        return stacked[(*earlier_axes, slice(-self._frame_length, None))]


@dataclass(frozen=True)
class Feature:
    """A table column inside an observation vector: one number, or one 0/1 element per category.

    All of its elements are NaN where the value is missing, or is a category that is not listed.
    """

    name: str
    categories: tuple[str, ...] = ()
    nullable: bool = False  # the log lacked some values, so the network is told when one is missing
    unit: str = ""  # what stood beside the number in each of the log's cells, such as kg

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Feature":
        return cls(**_with_tuples(data))

    @property
    def width(self) -> int:
        """The number of its elements in the observation."""
        return len(self.categories) if self.categories else 1

    @property
    def element_names(self) -> list[str]:
        if not self.categories:
            return [self.name]
        return [f"{self.name}={category}" for category in self.categories]


@dataclass(frozen=True)
class ObservationSpec:
    """The arrays of one unstacked observation. Dict keys are sorted, so their order never matters."""

    fields: tuple[Field, ...]
    features: tuple[Feature, ...] = ()  # set when the observation is one vector made from a table's row

    def flatten(self, observation: Any) -> Leaves:
        """Returns the arrays of a nested observation as they are: neither copied, cast nor checked for shape."""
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
        """Puts dicts and tuples around one value for each field, which undoes `flatten`."""
        return _nest([(field.path, leaf) for field, leaf in zip(self.fields, leaves, strict=True)])

    def join_frames(self, frames: Sequence[Any], library: ModuleType = np) -> Any:
        """Returns the nested, stacked observations that a policy takes, given each field's separate frames."""
        stacks = [field.join_frames(leaf, library) for field, leaf in zip(self.fields, frames, strict=True)]
        return self.nest(stacks)

    def read_as(self, stored: "ObservationSpec") -> "ObservationSpec":
        """Returns this spec with the layouts that a stored policy has for the same arrays."""
        stored_layouts = {(field.path, field.shape): field.layout for field in stored.fields}
        fields = []
        for field in self.fields:
            layout = stored_layouts.get((field.path, field.shape), field.layout)
            fields.append(field.with_layout(layout))
        return replace(self, fields=tuple(fields))

    def describe(self) -> str:
        return ", ".join(f"{field.name} {field.dtype}{list(field.shape)}" for field in self.fields)

    def to_json(self) -> dict[str, Any]:
        """Returns the spec without layouts, since those are how a policy reads the data and not a property of it."""
        data = asdict(self)
        for field in data["fields"]:
            del field["stored_layout"]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ObservationSpec":
        return cls(
            tuple(Field(**_with_tuples(field)) for field in data["fields"]),
            tuple(map(Feature.from_json, data["features"])),
        )


class ActionPart(NamedTuple):
    """One of the innermost spaces of a Dict or Tuple action."""

    path: FieldPath
    spec: "ActionSpec"

    @property
    def name(self) -> str:
        """Its keys and positions, such as `arm/grip`."""
        return "/".join(map(str, self.path))


@dataclass(frozen=True)
class ActionSpec:
    """An action space, of one of three kinds.

    - Discrete: one of `count` actions. Networks see indices from 0, and envs and datasets see `start` + index.
    - MultiDiscrete, if `counts` is set. MultiBinary and integer Box actions are these too, of another dtype.
    - Box, if `low` is set.

    Networks see the last two as flat vectors, and `count` is then the width of their output.

    A *composite* action, a Dict or Tuple, has `parts`. Networks see it as one MultiDiscrete or as one Box. If it has
    parts of both kinds it is `mixed`: a MultiDiscrete, whose elements are followed by those of its `box`.
    """

    count: int
    start: int = 0
    labels: tuple[str, ...] = ()  # a table's text actions, by index
    shape: tuple[int, ...] = ()  # MultiDiscrete and Box, as the env has it
    counts: tuple[int, ...] = ()  # MultiDiscrete, one entry per element
    starts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()  # Box, one entry per element
    high: tuple[float, ...] = ()
    # The env's own dtype, if it is known. Weights do not depend on it, so it does not tell two tasks apart.
    dtype: str | None = dataclasses.field(default=None, compare=False)
    numbers: tuple[int, ...] = ()  # a table's numbered actions by index, rising, if they skip some numbers
    parts: tuple[ActionPart, ...] = ()  # in the order of the env's own space

    @classmethod
    def of_parts(cls, parts: Sequence[ActionPart]) -> "ActionSpec":
        choices = [part.spec for part in parts if not part.spec.continuous]
        shape = (sum(part.spec.elements for part in parts),)
        if not choices:
            return replace(_joined_box([part.spec for part in parts]), parts=tuple(parts))
        counts = tuple(count for spec in choices for count in spec.choice_counts)
        return cls(sum(counts), shape=shape, counts=counts, parts=tuple(parts))

    def __post_init__(self) -> None:
        low = tuple(-math.inf if bound < -_NO_BOUND else bound for bound in self.low)
        high = tuple(math.inf if bound > _NO_BOUND else bound for bound in self.high)
        object.__setattr__(self, "low", low)  # the class is frozen
        object.__setattr__(self, "high", high)

    @property
    def discrete(self) -> bool:
        return not (self.counts or self.low)

    @property
    def continuous(self) -> bool:
        return bool(self.low)

    @property
    def mixed(self) -> bool:
        return bool(self.counts) and self.box is not None

    @property
    def choice_counts(self) -> tuple[int, ...]:
        """How many values each discrete element has."""
        return (self.count,) if self.discrete else self.counts

    @functools.cached_property
    def box(self) -> "ActionSpec | None":
        """The continuous elements alone, if there are any."""
        if self.continuous:
            return replace(self, parts=())
        boxes = [part.spec for part in self.parts if part.spec.continuous]
        return _joined_box(boxes) if boxes else None

    def with_box(self, box: "ActionSpec") -> "ActionSpec":
        """Returns this action with the bounds of another `box` of as many elements."""
        if not self.parts:
            return box
        parts = []
        for part, place in zip(self.parts, self.places, strict=True):
            if part.spec.continuous:
                in_box = slice(place.start - len(self.counts), place.stop - len(self.counts))
                dtype = box.dtype and (part.spec.dtype or box.dtype)
                part = part._replace(
                    spec=replace(part.spec, low=box.low[in_box], high=box.high[in_box], dtype=dtype)
                )
            parts.append(part)
        return self.of_parts(parts)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def element_specs(self) -> list["ActionSpec"]:
        """Each element of the flat action by itself: a Discrete action, or a Box of one number."""
        if self.parts:
            in_flat_order = sorted((part.spec for part in self.parts), key=lambda spec: spec.continuous)
            return [element for spec in in_flat_order for element in spec.element_specs]
        if self.continuous:
            return [
                ActionSpec(1, low=(low,), high=(high,)) for low, high in zip(self.low, self.high, strict=True)
            ]
        return list(map(ActionSpec, self.counts, self.starts)) or [self]

    @functools.cached_property
    def places(self) -> list[slice]:
        """Where each of the `parts` lies in a flat action."""
        order = sorted(range(len(self.parts)), key=lambda index: self.parts[index].spec.continuous)
        edges = itertools.accumulate((self.parts[index].spec.elements for index in order), initial=0)
        places = dict(zip(order, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        return [places[index] for index in range(len(self.parts))]

    def nest(self, values: Sequence[Any]) -> Any:
        """Puts the env's dicts and tuples around one value for each of the `parts`."""
        return _nest([(part.path, value) for part, value in zip(self.parts, values, strict=True)])

    def join(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Returns flat actions, given [batch, ...] for each of the `parts`."""
        flat = np.zeros((len(values[0]), self.elements), np.float64 if self.box else np.int64)
        for place, part_values in zip(self.places, values, strict=True):
            flat[:, place] = np.reshape(part_values, flat[:, place].shape)
        return flat

    @property
    def field(self) -> Field:
        """The shape and dtype of an action, as networks and the replay buffer have it."""
        if self.continuous:
            return Field((), (len(self.low),), "float32")
        if self.mixed:
            return Field((), self.shape, "float32")
        return Field((), () if self.discrete else (len(self.counts),), "int32")

    @property
    def names(self) -> list[str]:
        """The name of each choice, by index. With several elements, they are like `mode=2` or `0=2`."""
        if self.parts:
            return [
                f"{part.name}{'=' if part.spec.discrete else '/'}{name}"
                for part in self.parts
                if not part.spec.continuous
                for name in part.spec.names
            ]
        if self.counts:
            ranges = enumerate(zip(self.starts, self.counts, strict=True))
            return [
                f"{element}={start + index}" for element, (start, count) in ranges for index in range(count)
            ]
        values = self.labels or self.numbers or range(self.start, self.start + self.count)
        return [str(value) for value in values]

    def mask_places(self, actions: np.ndarray) -> np.ndarray:
        """Returns where in a mask each choice of these stored actions lies, as [batch, discrete elements]."""
        counts = self.choice_counts
        choices = actions.reshape(len(actions), self.elements)[:, : len(counts)]
        return choices.astype(np.int64) + np.cumsum([0, *counts[:-1]])

    def includes(self, actions: np.ndarray) -> np.ndarray:
        """Returns which of a log's discrete actions are among these."""
        if self.numbers:
            return np.isin(actions, self.numbers)
        return (actions >= self.start) & (actions < self.start + self.count) & (actions % 1 == 0)

    @property
    def env_dtype(self) -> str:
        """The dtype in which the env takes its actions."""
        if self.dtype:
            return self.dtype
        return "float32" if self.continuous else "int64"

    @functools.cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """A Box's `low` and `high` in `env_dtype`, rounded towards each other where that cannot hold them."""
        with np.errstate(over="ignore"):
            low, high = np.array([self.low, self.high]).astype(self.env_dtype)
            np.nextafter(low, high, out=low, where=low < self.low)
            np.nextafter(high, low, out=high, where=high > self.high)
        return low, high

    @property
    def open_sides(self) -> np.ndarray:
        """Where a Box has no lower bound, and where no upper one, as [2, elements]."""
        return np.isinf([self.low, self.high])

    @property
    def finite_bounds(self) -> np.ndarray:
        """A Box's bounds as [2, elements]. An open side lies 2 from the other, or at -1 or 1 if both are open."""
        bounds = np.array([self.low, self.high])
        outwards = np.array([[-1], [1]])
        opposite_bounds = bounds[::-1]
        opposite_is_open = self.open_sides[::-1]
        substitutes = np.where(opposite_is_open, outwards, opposite_bounds + 2 * outwards)
        return np.where(self.open_sides, substitutes, bounds)

    def stored_values(self, actions: np.ndarray) -> np.ndarray:
        """Converts a batch of actions from the env's or the log's own values to the form of `field`.

        A composite action has to be flat already, as `join` makes it.
        """
        field = self.field
        if self.parts and self.counts:
            by_part = zip(self.parts, self.places, strict=True)
            stored = self.join([part.spec.stored_values(actions[:, place]) for part, place in by_part])
            return stored.astype(field.dtype)
        if self.numbers:
            return np.searchsorted(self.numbers, actions.ravel()).astype(field.dtype)
        return (actions.reshape(-1, *field.shape) - self._first_values()).astype(field.dtype)

    def env_values(self, actions: np.ndarray) -> Any:
        """Converts a batch of actions from the form of `field` to the env's or the log's own values.

        A composite action comes as the env's dicts and tuples, with a batch for each part.
        """
        if self.parts:
            return self.nest(self.part_values(actions))
        if self.labels or self.numbers:
            return np.asarray(self.labels or self.numbers)[actions]
        if self.continuous:
            return np.clip(actions, *self.bounds).astype(self.env_dtype, copy=False).reshape(-1, *self.shape)
        values = (actions.astype(np.int64) + self._first_values()).astype(self.env_dtype, copy=False)
        return values if self.discrete else values.reshape(-1, *self.shape)

    def part_values(self, actions: np.ndarray) -> list[np.ndarray]:
        """Returns `env_values` for each of the `parts`."""
        values = []
        for (_, spec), place in zip(self.parts, self.places, strict=True):
            stored = actions[:, place].reshape(len(actions), *spec.field.shape).astype(spec.field.dtype)
            values.append(spec.env_values(stored))
        return values

    def each_env_value(self, actions: np.ndarray) -> list[Any]:
        """Returns `env_values` one by one, as a single env's `step` takes them."""
        if self.parts:
            by_part = zip(self.parts, self.part_values(actions), strict=True)
            columns = [part.spec._one_by_one(values) for part, values in by_part]
            return [self.nest(values) for values in zip(*columns, strict=True)]
        return self._one_by_one(self.env_values(actions))

    def _one_by_one(self, values: np.ndarray) -> list[Any]:
        if self.discrete:
            return values.tolist()
        return [values[index, ...] for index in range(len(values))]  # even of shape (), each stays an array

    def _first_values(self) -> np.ndarray:
        """Returns the env's value for index 0, with one for each element of a MultiDiscrete action."""
        return np.array(self.starts or self.start)

    def to_json(self) -> dict[str, Any]:
        data = asdict(replace(self, parts=()))
        del data["parts"]
        if self.parts:
            data["parts"] = [{"path": part.path, "spec": part.spec.to_json()} for part in self.parts]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ActionSpec":
        parts = [
            ActionPart(tuple(part["path"]), cls.from_json(part["spec"])) for part in data.get("parts", ())
        ]
        return cls.of_parts(parts) if parts else cls(**_with_tuples(data))


def _joined_box(boxes: Sequence[ActionSpec]) -> ActionSpec:
    """Returns one flat Box with the elements of all."""
    low = tuple(bound for box in boxes for bound in box.low)
    high = tuple(bound for box in boxes for bound in box.high)
    dtypes = [box.dtype for box in boxes if box.dtype]
    dtype = np.result_type(*dtypes).name if len(dtypes) == len(boxes) else None
    return ActionSpec(len(low), shape=(len(low),), low=low, high=high, dtype=dtype)


@dataclass(frozen=True)
class TaskSpec:
    """What a policy sees and does."""

    observation: ObservationSpec
    action: ActionSpec
    masked: bool = False  # each observation comes with the set of legal actions
    # The column of the table that listed the legal actions.
    allowed_column: str = dataclasses.field(default="", compare=False)
    # For a recurrent policy, what ordered its table's rows: the columns `episode`, `step` or `time`, and `first_step`.
    row_order: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # The names of a PettingZoo env's agents, which all share the policy. Their number does not shape its weights.
    seats: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def read_as(self, stored: "TaskSpec") -> "TaskSpec":
        """Returns this task for a run that resumes or starts from `stored`, whose weights fix how images are read."""
        return replace(self, observation=self.observation.read_as(stored.observation))

    def to_json(self) -> dict[str, Any]:
        layouts = [field.layout for field in self.observation.fields]
        specs = {"observation": self.observation.to_json(), "action": self.action.to_json()}
        return asdict(self) | specs | {"layouts": layouts}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TaskSpec":
        observation = ObservationSpec.from_json(data["observation"])
        fields = tuple(
            field.with_layout(layout)
            for field, layout in zip(observation.fields, data["layouts"], strict=True)
        )
        return cls(
            observation=replace(observation, fields=fields),
            action=ActionSpec.from_json(data["action"]),
            masked=data["masked"],
            allowed_column=data["allowed_column"],
            row_order=data["row_order"],
            seats=tuple(data.get("seats", ())),
        )


def _with_tuples(data: dict[str, Any]) -> dict[str, Any]:
    """Turns back into tuples the values that JSON made lists."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}


def _nest(leaves: list[tuple[FieldPath, Any]]) -> Any:
    """Returns the dicts and tuples in which each of these paths leads to its leaf."""
    first_path, first_leaf = leaves[0]
    if not first_path:
        return first_leaf
    children: dict[str | int, list[tuple[FieldPath, Any]]] = {}
    for path, leaf in leaves:
        children.setdefault(path[0], []).append((path[1:], leaf))
    is_tuple = isinstance(first_path[0], int)
    if not is_tuple:
        return {key: _nest(child) for key, child in children.items()}
    # A position whose arrays were all left out stays, empty, so that the others keep their numbers.
    positions = range(int(max(children)) + 1)
    return tuple(_nest(children[position]) if position in children else () for position in positions)
