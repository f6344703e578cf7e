"""Reads logged numbers, such as the setpoints 0.5 and 2.5, as a choice among `dataset.action_labels`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.values import per_step
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec


def as_choices(log: Log, labels: Sequence[str]) -> Log:
    """Returns the log with each action replaced by the position of the label that spells its number."""
    try:
        numbers = np.array(labels, float).astype(np.float32)
    except ValueError:
        raise Unreadable(
            f"its actions are numbers, so dataset.action_labels has to list those, not {listing(labels)}."
        ) from None
    if len(set(numbers.tolist())) < len(labels):
        raise Unreadable(f"dataset.action_labels names an action twice: {listing(labels)}.")

    def read(part: LogPart, notes: Notes) -> Iterator[EpisodeBlock]:
        for block in map(EpisodeBlock.of, part.read(notes)):
            actions = per_step(block.actions, "actions").astype(np.float32)
            matches = np.isclose(actions[:, None], numbers, rtol=1e-6, atol=0)
            known = matches.any(axis=1)
            if not known.all():
                raise Unreadable(
                    f"takes the action {actions[known.argmin()]:.7g}, which is not among dataset.action_labels."
                )
            yield replace(block, actions=np.abs(actions[:, None] - numbers).argmin(axis=1))

    parts = [part._replace(read=partial(read, part)) for part in log.parts]
    return replace(log, action_spec=ActionSpec(len(labels), labels=tuple(labels)), parts=parts)
