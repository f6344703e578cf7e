"""The names of weights, under which checkpoints and policy files hold them. This file needs no TensorFlow.

A name is a path such as `torso/dense_0/kernel` or `heads/q/dense_1/bias`. It follows from the network's structure
alone, and so is the same in every process and in every copy of the network.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from hvd_rl.errors import InputError

if TYPE_CHECKING:
    import keras

Weights = Mapping[str, np.ndarray]
T = TypeVar("T")
_KERAS_COUNTER = re.compile(r"_\d+$")
_MAX_LISTED = 3


class SavedVariable(Protocol):
    """What saving and loading need of a variable."""

    @property
    def shape(self) -> Iterable[int]: ...

    def numpy(self) -> np.ndarray: ...

    def assign(self, value: np.ndarray, /) -> object: ...


def under(prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    """Returns the same values, with `prefix/` before each name."""
    return {f"{prefix}/{name}": value for name, value in named.items()}


def layer_weights(model: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Returns the weights of a Keras layer or model, as `dense_0/kernel`, `dense_0/bias`, `dense_1/kernel`...

    Keras counts the layers of the whole process in their names, so those of each kind are counted anew here.
    """
    layer_names: dict[str, str] = {}  # by Keras' path
    kinds: Counter[str] = Counter()
    names = []
    for weight in model.weights:
        layer_path, _, weight_name = weight.path.rpartition("/")
        if layer_path not in layer_names:
            kind = without_counter(layer_path.rpartition("/")[2]) or "layer"
            layer_names[layer_path] = f"{kind}_{kinds[kind]}"
            kinds[kind] += 1
        names.append(f"{layer_names[layer_path]}/{without_counter(weight_name)}")
    return dict(zip(made_unique(names), model.weights, strict=True))


def without_counter(keras_name: str) -> str:
    """Returns `dense` for `dense_7`."""
    return _KERAS_COUNTER.sub("", keras_name)


def made_unique(names: Iterable[str]) -> list[str]:
    """Returns the names with `_1`, `_2` and so on after each repeat."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        unique.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return unique


def head_of(name: str) -> str | None:
    """Returns the head that a weight belongs to, or None for one that comes before the heads."""
    part, head, *_ = name.split("/")
    return head if part == "heads" else None


def head_names(weights: Weights) -> list[str]:
    heads = dict.fromkeys(map(head_of, weights))
    return [head for head in heads if head]


def with_head_renamed(weights: Weights, old: str, new: str) -> dict[str, np.ndarray]:
    return {name.replace(f"heads/{old}/", f"heads/{new}/", 1): array for name, array in weights.items()}


def with_head_from(source: Weights, head: str, weights: Weights) -> dict[str, np.ndarray]:
    """Returns `weights` with the source's version of this head in place of their own. Either may lack it."""
    others = {name: array for name, array in weights.items() if head_of(name) != head}
    return others | {name: array for name, array in source.items() if head_of(name) == head}


def read_variables(variables: Mapping[str, SavedVariable]) -> dict[str, np.ndarray]:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def assign_variables(variables: Mapping[str, SavedVariable], weights: Weights, refusal: str) -> None:
    """Assigns each variable the array of its name. If any does not fit, raises InputError and assigns none."""
    misfits = []
    for name in {**variables, **weights}:
        if name not in weights:
            misfits.append(f"{name} is missing")
        elif name not in variables:
            misfits.append(f"{name} has no place here")
        elif weights[name].shape != tuple(variables[name].shape):
            misfits.append(
                f"{name} has the shape {list(weights[name].shape)}, not {list(variables[name].shape)}"
            )
    if misfits:
        others = f"; and {len(misfits) - _MAX_LISTED} more" if len(misfits) > _MAX_LISTED else ""
        raise InputError(f"{refusal} ({'; '.join(misfits[:_MAX_LISTED])}{others})")
    for name, variable in variables.items():
        variable.assign(weights[name])


def weights_sha256(weights: Weights) -> str:
    """Returns a digest of the values in their order. The names do not count."""
    return hashlib.sha256(b"".join(array.tobytes() for array in weights.values())).hexdigest()
