"""The three HDF5 layouts that d3rlpy has had."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from hvd_rl.datasets.codecs.hdf5 import child, member, values
from hvd_rl.datasets.formats.flat import FlatRows, flag_column, flat_log
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import box_action, unstated_action
from hvd_rl.datasets.steps import Spans, Steps, spans_of, unpaired_episode
from hvd_rl.datasets.values import field_of, flags
from hvd_rl.specs.episodes import Episode, EpisodeBlock
from hvd_rl.specs.spaces import ObservationSpec


def open_d3rlpy(file: Path, root: h5py.File) -> Log:
    if "num_episodes" in root:
        return _open_episodes(file, root)
    arrays = {key: member(root, key) for key in ("observations", "actions", "rewards", "terminals")}
    rows, ends = FlatRows.of(arrays), "terminals"
    if not values(root, "discrete_action"):
        if arrays["actions"].dtype.kind != "f":
            raise Unreadable("says that its actions are continuous, but holds integers.")
        rows = replace(rows, action=box_action(arrays["actions"].shape[1:]))
    if "version" in root or "episode_terminals" in root:  # the earliest files have neither
        ends = "episode_terminals"
        arrays[ends] = member(root, ends)
    spans = spans_of(flag_column(arrays, "terminals"), flag_column(arrays, ends))
    if "version" in root:
        return flat_log("d3rlpy 1.1", file, rows, spans)
    return flat_log("d3rlpy 1.0", file, rows, spans, _arrivals)


def _arrivals(names: np.ndarray, steps: Steps, spans: Spans, notes: Notes) -> EpisodeBlock:
    """Up to 1.0, a row has the reward for arriving there, and the final observation has a row of its own."""
    first, lengths = spans.starts - spans.starts[0], spans.lengths - 1
    notes.drop("the episode has an observation but no action", (lengths == 0).sum())
    actions, rewards = np.delete(steps.actions, first + lengths, axis=0), np.delete(steps.rewards, first)
    facts = spans.terminated, spans.truncated, np.zeros_like(first), lengths, np.arange(len(first))
    return EpisodeBlock(names.astype(object), *facts, steps.observations, actions, rewards).select(
        lengths > 0
    )


def _open_episodes(file: Path, root: h5py.File) -> Log:
    count = int(values(root, "num_episodes"))
    if count < 1 or f"actions_{count - 1}" not in root or f"actions_{count}" in root or count > len(root):
        raise Unreadable(f"`num_episodes` is {count}, which is not the number of episodes in it.")
    first = child(root, "actions_0")
    action = unstated_action(
        first.shape[1:], first.dtype, (values(root, f"actions_{n}") for n in range(count))
    )
    paths: list[tuple[int, ...]] = [()]
    if "observations_0_0" in root:
        paths = [
            (j,) for j in itertools.takewhile(lambda j: f"observations_0_{j}" in root, itertools.count())
        ]

    def keys(number: int) -> list[str]:
        return ["_".join(map(str, ("observations", number, *path))) for path in paths]

    def read(number: int, notes: Notes) -> Iterator[Episode]:
        observations = tuple(values(root, key) for key in keys(number))
        steps = Steps(observations, values(root, f"actions_{number}"), values(root, f"rewards_{number}"))
        terminated = flags([values(root, f"terminated_{number}")], f"terminated_{number}")[0]
        yield from unpaired_episode(number, steps, terminated, notes)

    leaves = [child(root, key) for key in keys(0)]
    fields = (field_of(path, leaf.shape[1:], leaf.dtype) for path, leaf in zip(paths, leaves, strict=True))
    parts = [LogPart(str(file), partial(read, number)) for number in range(count)]
    return Log("d3rlpy 2", [file], ObservationSpec(tuple(fields)), action, parts)
