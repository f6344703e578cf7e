"""Converts a log's values to the form that `reconcile` has decided on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hvd_rl.datasets.spaces.box_actions import from_normalized
from hvd_rl.datasets.spaces.task_matching import channel_axes
from hvd_rl.datasets.values import checked_observations
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.rows import Rows
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec


class BoxConversion(NamedTuple):
    """How a log's Box actions, or the Box elements that end its mixed ones, become the task's."""

    action: ActionSpec  # the task's Box
    stretch: bool  # from [-1, 1] to the bounds
    clip: bool  # to the bounds, since the env did nothing outside them
    # Set if clipping does more than undo rounding: a density says nothing of the mass that then lies on a bound.
    drop_propensities: bool

    def apply(self, rows: Rows) -> None:
        """Replaces the columns `action` and `propensity` of a shard's rows."""
        choices, quantities = np.split(rows["action"], [-self.action.count], axis=1)
        if self.stretch:
            quantities = from_normalized(quantities, self.action)
        if self.clip:
            quantities = np.clip(quantities, *self.action.bounds).astype(np.float32)
        rows["action"] = np.hstack([choices, quantities]) if choices.shape[1] else quantities
        if self.drop_propensities:
            rows.pop("propensity", None)
        elif self.stretch and "propensity" in rows:
            widths = np.subtract(self.action.high, self.action.low)
            rows["propensity"] = (rows["propensity"] / np.prod(widths[widths > 0] / 2)).astype(np.float32)


def convert_observations(
    block: EpisodeBlock, logged: ObservationSpec, wanted: ObservationSpec
) -> EpisodeBlock:
    """Returns the episodes with the wanted keys only, in the wanted shapes, channel order and dtypes."""
    positions = {field.path: position for position, field in enumerate(logged.fields)}
    observations = []
    for wanted_field in wanted.fields:
        position = positions[wanted_field.path]
        logged_field = logged.fields[position]
        leaf = block.observations[position]
        if axes := channel_axes(logged_field, wanted_field):
            leaf = np.moveaxis(leaf, *axes)
        if logged_field != wanted_field:
            leaf = leaf.reshape(len(leaf), *wanted_field.shape)
            leaf = checked_observations(leaf, wanted_field, block, nullable=bool(logged.features))
        observations.append(leaf)
    return replace(block, observations=tuple(observations))
