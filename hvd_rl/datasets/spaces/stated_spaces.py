"""Specs from the Gymnasium spaces that some logs state, given as plain dicts with Gymnasium's own names."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import SUPPORTED, box_action
from hvd_rl.datasets.values import FieldPath, field_of
from hvd_rl.specs.spaces import ActionPart, ActionSpec, Field, ObservationSpec

MOST_STATED_ACTIONS = 100_000


def stated_observation(space: dict[str, Any], notes: Notes) -> ObservationSpec:
    """Returns the spec of the space's arrays of numbers. Keys that hold anything else go into the notes."""
    fields = tuple(_fields(space, (), notes))
    if not fields:
        raise Unreadable("its observation space has no array of numbers.")
    return ObservationSpec(fields)


def _fields(space: dict[str, Any], path: FieldPath, notes: Notes) -> Iterator[Field]:
    match space["type"]:
        case "Dict":
            for key in sorted(space["subspaces"]):
                yield from _fields(space["subspaces"][key], (*path, key), notes)
        case "Tuple":
            for position, subspace in enumerate(space["subspaces"]):
                yield from _fields(subspace, (*path, position), notes)
        case "Discrete":
            yield Field(path, (), "int64", (int(space["n"]),), (int(space.get("start", 0)),))
        case "MultiDiscrete":
            counts = np.asarray(space["nvec"], np.int64)
            starts = np.broadcast_to(space.get("start", 0), counts.shape)
            yield Field(
                path, counts.shape, "int64", tuple(counts.ravel().tolist()), tuple(starts.ravel().tolist())
            )
        case "MultiBinary":
            yield field_of(path, tuple(np.ravel(space["n"])), "int8")
        case "Box":
            field = field_of(path, space["shape"], space["dtype"])
            if field.dtype == "uint8":
                field = replace(field, high=max(int(np.max(space["high"])), 1))
            yield field
        case other:
            if not notes.leaves_out(path):
                raise Unreadable(f"{Field(path, (), '').name} is a {other} space, not an array of numbers.")


def stated_action(space: dict[str, Any]) -> ActionSpec:
    """Returns the spec of a Discrete space or a Box of floats, and refuses any other."""
    if space["type"] == "Box":
        dtype = np.dtype(space["dtype"])
        if dtype.kind == "f":
            return box_action(space["shape"], space["low"], space["high"], dtype.name)
    if space["type"] != "Discrete":
        kind = "an integer Box" if space["type"] == "Box" else f"a {space['type']}"
        raise Unreadable(f"its actions are compound ({kind} space). {SUPPORTED}")
    if not 1 <= space["n"] <= MOST_STATED_ACTIONS:
        raise Unreadable(f"claims {space['n']} actions; there may be 1 to {MOST_STATED_ACTIONS:,}.")
    return ActionSpec(int(space["n"]), int(space.get("start", 0)))


def stated_composite_action(space: dict[str, Any]) -> ActionSpec:
    """Returns the spec of any action space that an env may have, which may be a Dict or a Tuple."""
    parts = list(_action_parts(space, ()))
    if not parts:
        raise Unreadable("its action space is empty.")
    action = ActionSpec.of_parts(parts) if parts[0].path else parts[0].spec
    if action.count > MOST_STATED_ACTIONS:
        raise Unreadable(f"claims {action.count} actions; there may be 1 to {MOST_STATED_ACTIONS:,}.")
    return action


def _action_parts(space: dict[str, Any], path: FieldPath) -> Iterator[ActionPart]:
    kind = space["type"]
    if kind in ("Dict", "Tuple"):
        subspaces = space["subspaces"]
        for key, subspace in subspaces.items() if kind == "Dict" else enumerate(subspaces):
            yield from _action_parts(subspace, (*path, key))
    elif kind in ("MultiDiscrete", "MultiBinary"):
        (field,) = _fields(space, path, Notes())
        elements = math.prod(field.shape)
        if elements > MOST_STATED_ACTIONS or min(field.counts, default=1) < 1:
            raise Unreadable(f"claims actions of shape {list(field.shape)}, of which some cannot exist.")
        counts = field.counts or (2,) * elements
        starts = field.starts or (0,) * elements
        yield ActionPart(
            path, ActionSpec(sum(counts), shape=field.shape, counts=counts, starts=starts, dtype=field.dtype)
        )
    else:
        yield ActionPart(path, stated_action(space))
