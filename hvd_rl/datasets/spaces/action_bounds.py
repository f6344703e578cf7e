"""Settles the bounds of a log's Box actions, and brings the actions into the env's units."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.spaces.box_actions import bounds_text, from_normalized, same_elements, states_bounds
from hvd_rl.datasets.spaces.task_matching import ROUNDING, describe_actions, within
from hvd_rl.errors import InputError
from hvd_rl.specs.rows import NO_STEP, Rows
from hvd_rl.specs.spaces import ActionSpec

# Networks divide by an element's range, so one that never varied gets this share of its value on either side.
_LEAST_MARGIN = 1e-4


class Fit(NamedTuple):
    """How a log's actions become the task's."""

    action: ActionSpec
    normalized: bool
    limited: bool  # nothing outside the bounds was really done
    clipped: bool  # and the log passes them by more than rounding
    warnings: list[str]

    def apply(self, rows: Rows) -> None:
        action, values = self.action, rows["action"]
        if self.normalized:
            values = from_normalized(values, action)
        rows["action"] = np.clip(values, *action.bounds).astype(np.float32) if self.limited else values
        if self.clipped:
            rows.pop("propensity", None)  # a density says nothing of the mass that now lies on a bound
        elif self.normalized and "propensity" in rows:
            widths = np.subtract(action.high, action.low)
            rows["propensity"] = (rows["propensity"] / np.prod(widths[widths > 0] / 2)).astype(np.float32)


def extent(rows: Rows) -> list[list[float]]:
    """The least and the greatest value of each element of a shard's actions."""
    taken = (rows["kind"] != NO_STEP)[:, None]
    return [
        rows["action"].min(axis=0, initial=np.inf, where=taken).tolist(),
        rows["action"].max(axis=0, initial=-np.inf, where=taken).tolist(),
    ]


def fit_actions(
    dataset: Dataset,
    extents: list[list[list[float]]],
    wanted: ActionSpec | None,
    name: str,
    settings: ReadingSettings,
) -> Fit:
    """`extents` are those of all shards. `wanted` is the action of the env or the policy called `name`."""
    own, normalized, warnings = dataset.action_spec, dataset.actions_normalized, []
    assert own is not None
    logged = np.array([np.min(extents, axis=0)[0], np.max(extents, axis=0)[1]])
    if wanted and not (wanted.low and same_elements(own.shape, wanted.shape)):
        raise InputError(
            f"{dataset.name} has {describe_actions(own)}, but {name} has {describe_actions(wanted)}."
        )
    unit = np.array([[-1.0], [1.0]]).repeat(own.count, axis=1)
    action, name = (wanted, name) if wanted else (_filled(own, unit if normalized else logged), "its space")
    bounds, has = (
        np.array([action.low, action.high]),
        f"{dataset.name}: its actions span {bounds_text(*logged)}",
    )
    allows = f"{name} has the bounds {bounds_text(*bounds)}"
    if normalized and not np.isfinite(bounds).all():
        raise InputError(f"dataset.actions_normalized: {allows}, to which [-1, 1] cannot be stretched.")
    # Only a space has a dtype. Without one, the bounds are the range of this log or an earlier one.
    from_space = (wanted or own).dtype is not None
    outside = not within(logged, unit if normalized else bounds)
    clipped = outside and getattr(settings, "clip_actions", False)
    if outside and not clipped:
        clip = "If the env clipped them, set dataset.clip_actions=true."
        if normalized:
            raise InputError(f"{has}, but dataset.actions_normalized says that they are in [-1, 1]. {clip}")
        if not from_space:
            warnings.append(
                f"{has}, and {name} acts only in {bounds_text(*bounds)}, the range of its own log."
            )
        else:
            scale = "If [-1, 1] stands for the whole range, set dataset.actions_normalized=true."
            cure = (
                scale
                if within(logged, unit)
                else f"Check that the log is from this env, in its units. {clip}"
            )
            raise InputError(f"{has}, but {allows}. {cure}")
    elif not normalized and from_space and _fills_only_unit(logged, bounds, unit):
        warnings.append(
            f"{has}, which is within [-1, 1], but {allows}. They are taken as they are. If [-1, 1] stands for "
            "the whole range, as in most of RLlib's logs, set dataset.actions_normalized=true."
        )
    elif wanted and states_bounds(own) and not normalized and not np.allclose([own.low, own.high], bounds):
        warnings.append(
            f"{dataset.name}: was logged in the bounds {bounds_text(own.low, own.high)}, but {allows}."
        )
    return Fit(action, normalized, from_space or clipped, clipped, warnings)


def _fills_only_unit(logged: np.ndarray, bounds: np.ndarray, unit: np.ndarray) -> bool:
    return within(logged, unit) and bool((np.isfinite(bounds) & (np.abs(bounds) > 1 + ROUNDING)).any())


def _filled(own: ActionSpec, seen: np.ndarray) -> ActionSpec:
    """With `seen` in place of the bounds that are infinite."""
    stated = np.array([own.low, own.high])
    if not (open_sides := own.open_sides).any():
        return own
    bounds = np.where(open_sides, np.clip(seen, *stated), stated)
    margin = _LEAST_MARGIN * np.where(bounds[0] == 0, 1, np.abs(bounds[0])) * (bounds[0] == bounds[1])
    low, high = (bounds + open_sides * [-margin, margin]).astype(np.float32).tolist()
    return replace(own, low=tuple(low), high=tuple(high), dtype=None)
