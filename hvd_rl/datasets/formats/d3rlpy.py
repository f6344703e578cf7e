"""The three HDF5 layouts that d3rlpy has had."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.hdf5 import child, member, values
from hvd_rl.datasets.episodes.steps import Spans, Steps, judge_ends, spans_of, unpaired_episode
from hvd_rl.datasets.formats.flat import FlatRows, flag_column, flat_log
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.arrays import layout_report
from hvd_rl.datasets.schema.evidence import Ending, Grouping, Role
from hvd_rl.datasets.spaces.box_actions import box_action, unstated_action
from hvd_rl.datasets.values import field_of, flags
from hvd_rl.specs.episodes import Episode, EpisodeBlock
from hvd_rl.specs.spaces import ObservationSpec


def open_d3rlpy(file: Path, root: h5py.File, settings: ReadingSettings) -> Log:
    if "num_episodes" in root:
        return _open_version_2(file, root, settings)
    return _open_version_1(file, root, settings)


def _open_version_1(file: Path, root: h5py.File, settings: ReadingSettings) -> Log:
    """Opens flat arrays with a row per step."""
    roles = {
        "observations": Role.FEATURE,
        "actions": Role.ACTION,
        "rewards": Role.REWARD,
        "terminals": Role.TERMINATED,
    }
    arrays = {key: member(root, key) for key in roles}
    rows = FlatRows.of(arrays)
    if not values(root, "discrete_action"):
        if arrays["actions"].dtype.kind != "f":
            raise Unreadable("says that its actions are continuous, but holds integers.")
        rows = replace(rows, action=box_action(arrays["actions"].shape[1:]))

    ends_key = "terminals"
    ending = Ending.TERMINATED_ONLY
    if "version" in root or "episode_terminals" in root:  # The earliest files have neither.
        ends_key = "episode_terminals"
        ending = Ending.SEPARATE_FLAGS
        arrays[ends_key] = member(root, ends_key)
        roles[ends_key] = Role.DONE
    spans = spans_of(flag_column(arrays, "terminals"), flag_column(arrays, ends_key))
    rows_without_a_step = 0 if "version" in root else 1
    spans = _with_time_limits(spans, spans.lengths - rows_without_a_step, settings, rows.notes)
    schema = layout_report("d3rlpy", roles, Grouping.FLAGS, ending)
    if "version" in root:
        return flat_log("d3rlpy 1.1", file, rows, spans, schema)
    return flat_log("d3rlpy 1.0", file, rows, spans, schema, build=_block_of_arrivals)


def _with_time_limits(spans: Spans, lengths: np.ndarray, settings: ReadingSettings, notes: Notes) -> Spans:
    """Judges the ends of a log that marks no time limit, since d3rlpy lets its user pass `done` for `terminals`."""
    if settings.strict and spans.terminated[:-1].all():
        return judge_ends(spans, lengths, settings.time_limit_steps, notes)
    return spans


def _block_of_arrivals(ids: np.ndarray, steps: Steps, spans: Spans, notes: Notes) -> EpisodeBlock:
    """Builds episodes from the rows of d3rlpy 1.0 and earlier.

    There a row has the reward for arriving at its observation, and the final observation has a row of its own.
    """
    first_rows = spans.starts - spans.starts[0]
    lengths = spans.lengths - 1
    notes.drop("the episode has an observation but no action", (lengths == 0).sum())
    block = EpisodeBlock(
        ids=ids.astype(object),
        terminated=spans.terminated,
        truncated=spans.truncated,
        leads=np.zeros_like(first_rows),
        lengths=lengths,
        groups=np.arange(len(spans)),
        observations=steps.observations,
        actions=np.delete(steps.actions, first_rows + lengths, axis=0),
        rewards=np.delete(steps.rewards, first_rows),
    )
    return block.select(lengths > 0)


def _open_version_2(file: Path, root: h5py.File, settings: ReadingSettings) -> Log:
    """Opens a set of arrays for each episode: `observations_7`, or `observations_7_0` and on for a tuple."""
    count = int(values(root, "num_episodes"))
    if count < 1 or f"actions_{count - 1}" not in root or f"actions_{count}" in root or count > len(root):
        raise Unreadable(f"`num_episodes` is {count}, which is not the number of episodes in it.")
    first_actions = child(root, "actions_0")
    all_actions = (values(root, f"actions_{number}") for number in range(count))
    action = unstated_action(first_actions.shape[1:], first_actions.dtype, all_actions)

    tuple_members = itertools.takewhile(lambda index: f"observations_0_{index}" in root, itertools.count())
    paths: list[tuple[int, ...]] = [(index,) for index in tuple_members] or [()]

    def observation_keys(number: int) -> list[str]:
        return ["_".join(map(str, ("observations", number, *path))) for path in paths]

    notes = Notes()
    lengths = np.array([child(root, f"actions_{number}").shape[0] for number in range(count)])
    flagged = flags([values(root, f"terminated_{number}") for number in range(count)], "terminated")
    stops = lengths.cumsum()
    spans = _with_time_limits(Spans(stops - lengths, stops, flagged, ~flagged), lengths, settings, notes)

    def read(number: int, notes: Notes) -> Iterator[Episode]:
        observations = tuple(values(root, key) for key in observation_keys(number))
        steps = Steps(observations, values(root, f"actions_{number}"), values(root, f"rewards_{number}"))
        yield from unpaired_episode(number, steps, spans.terminated[number], notes)

    leaves = [child(root, key) for key in observation_keys(0)]
    fields = (field_of(path, leaf.shape[1:], leaf.dtype) for path, leaf in zip(paths, leaves, strict=True))
    parts = [LogPart(str(file), partial(read, number)) for number in range(count)]
    return Log("d3rlpy 2", [file], ObservationSpec(tuple(fields)), action, parts, notes)
