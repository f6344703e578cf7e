"""Opens RLlib's logs, and puts the steps of its `index` together as episodes."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.episodes.steps import (
    Spans,
    Steps,
    block_of,
    block_parts,
    join_steps,
    judge_ends,
    spans_of,
)
from hvd_rl.datasets.formats.rllib.blocks import Block, LoadedBlock, load
from hvd_rl.datasets.formats.rllib.episodes import holds_episodes, open_rllib_episodes
from hvd_rl.datasets.formats.rllib.index import Index, index_steps
from hvd_rl.datasets.formats.rllib.values import leaves_of, spec_of
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import NO_SUCCESSOR, REPEATED, Notes
from hvd_rl.datasets.values import found_propensities
from hvd_rl.specs.episodes import EpisodeBlock, rank_among_equals
from hvd_rl.specs.spaces import ObservationSpec

_CACHED_BLOCKS = 4
_RUN_FOLDER = re.compile(r"run-(?P<worker>\d+)-(?P<count>\d+)")
_PROBED_ENDS = 16


@dataclass(frozen=True)
class _StepReader:
    """Reads the observations that records of the index point to."""

    spec: ObservationSpec
    blocks: list[Block]
    load_block: Callable[[Block], LoadedBlock]
    has_propensities: bool

    def steps(self, records: np.ndarray) -> Steps:
        runs = []
        for run in np.split(records, np.flatnonzero(np.diff(records["block"])) + 1):
            block = self.blocks[run["block"][0]]
            rows = run["row"].tolist()
            with reading(block.place):
                loaded = self.load_block(block)
                observations = leaves_of(loaded.observations("obs", rows), self.spec)
                next_observations = leaves_of(loaded.observations("new_obs", rows), self.spec)
            propensities = run["propensity"] if self.has_propensities else None
            runs.append(
                Steps(
                    observations, run["action"], run["reward"], next_observations, propensities=propensities
                )
            )
        return join_steps(runs)


def open_rllib(source: Source, settings: ReadingSettings) -> Log:
    """Opens files that all hold episodes, or all hold single steps."""
    episode_file = None
    step_file = None
    for file in source.files:
        if holds_episodes(file):
            episode_file = file
        else:
            step_file = file
    if episode_file and step_file:
        raise Unreadable(f"{episode_file} holds episodes, but {step_file} single steps. Name one kind.")
    if episode_file:
        return open_rllib_episodes(source.files, settings.policy_id)
    return _open_steps(source.files, settings)


def _open_steps(files: list[Path], settings: ReadingSettings) -> Log:
    notes = Notes()
    index = index_steps(files, settings.policy_id)
    reader = _step_reader(index, settings.policy_id, notes)
    records = _in_order(_without_repeats(index.records, reader, notes))
    spans = _episode_spans(records, reader, settings, index.action is not None, notes)

    # An id that goes on after an end names several episodes, which get `#1`, `#2` and so on.
    episodes = records["episode"][spans.starts]
    names = [index.episode_names[episode] for episode in episodes.tolist()]
    ids: list[int | str] = []
    for name, repeat in zip(names, rank_among_equals(episodes).tolist(), strict=True):
        first_id = name or 0
        ids.append(f"{first_id}#{repeat}" if repeat else first_id)
    unnamed = np.array([name is None for name in names])

    def place(number: int) -> str:
        return index.blocks[records["block"][spans.starts[number]]].place

    def read(chosen: slice, notes: Notes) -> EpisodeBlock:
        steps = reader.steps(records[spans[chosen].rows])
        return block_of(ids[chosen], steps, spans[chosen], notes, breaks_are_resets=unnamed[chosen])

    parts = block_parts(spans.lengths, reader.spec, place, read)
    return Log("RLlib", files, reader.spec, index.action, parts, notes)


def _step_reader(index: Index, policy: str | None, notes: Notes) -> _StepReader:
    """Returns a reader for observations that are like the first step's."""
    load_block = lru_cache(_CACHED_BLOCKS)(partial(load, policy=policy))
    first = index.records[0]
    first_block = index.blocks[first["block"]]
    with reading(first_block.place):
        spec = spec_of(load_block(first_block).observations("obs", [int(first["row"])]), notes)
    return _StepReader(spec, index.blocks, load_block, _has_propensities(index, notes))


def _has_propensities(index: Index, notes: Notes) -> bool:
    """Returns whether every step has a true action probability.

    RLlib writes 1 for a policy that explores without a distribution, as DQN does, which is not the truth.
    """
    logged = index.records["propensity"]
    if np.isnan(logged).all() or (logged == 1).all():
        return False
    return found_propensities(lambda: logged, len(logged), index.action, notes, "action_prob") is not None


def _without_repeats(records: np.ndarray, reader: _StepReader, notes: Notes) -> np.ndarray:
    """Returns the records without those that a later folder holds again.

    Without a row limit per file, each of a worker's folders starts with all that its last one held.
    """
    workers: dict[tuple[Path, int], dict[int, list[int]]] = defaultdict(dict)  # block numbers, by folder
    for number, block in enumerate(reader.blocks):
        folder = block.file.parent
        if match := _RUN_FOLDER.fullmatch(folder.name):
            workers[folder.parent, int(match["worker"])].setdefault(int(match["count"]), []).append(number)
    repeated_blocks: list[int] = []
    for worker in sorted(workers):
        folders = workers[worker]
        for earlier_blocks, later_blocks in pairwise(folders[count] for count in sorted(folders)):
            earlier = records[np.isin(records["block"], earlier_blocks)]
            later = records[np.isin(records["block"], later_blocks)]
            if 0 < len(earlier) < len(later) and _same_steps(earlier, later[: len(earlier)], reader):
                repeated_blocks += earlier_blocks
                notes.drop(REPEATED, len(earlier))
    return records[~np.isin(records["block"], repeated_blocks)]


def _same_steps(earlier: np.ndarray, later: np.ndarray, reader: _StepReader) -> bool:
    """Compares two runs of records, and the observations at their two ends."""
    for key in ("episode", "action", "reward", "terminated", "truncated"):
        if (earlier[key] != later[key]).any():
            return False
    earlier_ends = reader.steps(earlier[[0, -1]]).observations
    later_ends = reader.steps(later[[0, -1]]).observations
    return all(map(np.array_equal, earlier_ends, later_ends))


def _in_order(records: np.ndarray) -> np.ndarray:
    """Sorts records by episode, and within one by `t`. An episode whose `t` repeats keeps the files' order."""
    by_time = records[np.lexsort((records["t"], records["episode"]))]
    is_repeat = (np.diff(by_time["episode"]) == 0) & (np.diff(by_time["t"]) == 0)
    episodes_with_repeats = by_time["episode"][1:][is_repeat]
    time = np.where(np.isin(records["episode"], episodes_with_repeats), 0, records["t"])
    return records[np.lexsort((time, records["episode"]))]


def _episode_spans(
    records: np.ndarray, reader: _StepReader, settings: ReadingSettings, continuous: bool, notes: Notes
) -> Spans:
    """Returns the rows of each episode in the sorted records, and how it ended."""
    is_last_of_id = np.diff(records["episode"], append=-1) != 0
    spans = spans_of(records["terminated"], records["truncated"], is_last_of_id)
    last_records = records[spans.stops - 1]
    unclear = last_records["unclear"] & spans.terminated
    lengths = np.maximum(spans.lengths, last_records["t"] + 1)  # the log may lack an episode's first steps
    successors_lost = _ends_hold_resets(records, spans, reader)
    time_limit = settings.time_limit_steps
    if successors_lost and continuous and not (time_limit or settings.strict):
        time_limit = _evident_limit(lengths, unclear, notes)
    judged = judge_ends(spans[unclear], lengths[unclear], time_limit, notes)
    spans.terminated[unclear] = judged.terminated
    spans.truncated[unclear] = judged.truncated
    if not successors_lost:
        return spans
    notes.drop(NO_SUCCESSOR, spans.truncated.sum())
    spans = replace(spans, stops=spans.stops - spans.truncated, truncated=np.zeros(len(spans), bool))
    return spans[spans.lengths > 0]


def _ends_hold_resets(records: np.ndarray, spans: Spans, reader: _StepReader) -> bool:
    """Returns whether a last step's `new_obs` is the next episode's first, as in logs made from a flat buffer."""
    ended = spans.terminated | spans.truncated
    stops = spans.stops[:-1][ended[:-1]][:_PROBED_ENDS]
    resets = 0
    for stop in stops:
        steps = reader.steps(records[stop - 1 : stop + 1])  # an episode's last step, and the next one's first
        successor = [leaf[0] for leaf in steps.next_observations]
        stood_still = all(map(np.array_equal, successor, (leaf[0] for leaf in steps.observations)))
        is_next_start = all(map(np.array_equal, successor, (leaf[1] for leaf in steps.observations)))
        if is_next_start and not stood_still:
            resets += 1
    if any(field.dtype == "float32" for field in reader.spec.fields):
        return resets > 0.5 * len(stops)
    # Among a few discrete states, an episode may by chance end where the next begins.
    return resets > 0.9 * len(stops) and resets >= 8


def _evident_limit(lengths: np.ndarray, unclear: np.ndarray, notes: Notes) -> int | None:
    """Returns the length at which all episodes with an unclear end stop, if there is one, and warns of it.

    A step whose successor is lost and whose end is in doubt can only be left out.
    """
    longest = int(lengths.max())
    if longest < 2 or unclear.sum() < 3 or (lengths[unclear] != longest).any():
        return None
    notes.warn(
        f"Every episode is `done` after {longest} steps, which looks like a time limit, and its last `new_obs` is "
        f"the next episode's first. Those steps are left out. To confirm that, set dataset.time_limit_steps="
        f"{longest}; if they ended the task, set a greater one."
    )
    return longest
