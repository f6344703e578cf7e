"""RLlib's logs of transitions. Files cut through episodes, so opening indexes the rows by episode."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.formats.rllib_blocks import OBSERVATIONS, Block, Rows, load, scan, several_policies
from hvd_rl.datasets.formats.rllib_episodes import holds_episodes, open_rllib_episodes
from hvd_rl.datasets.formats.rllib_values import leaves_of, spec_of
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import REPEATED, Notes
from hvd_rl.datasets.steps import Steps, block_of, block_parts, join_steps, judge_ends, spans_of
from hvd_rl.datasets.values import discrete_actions, flags, per_step
from hvd_rl.specs.episodes import EpisodeBlock, rank_among_equals
from hvd_rl.specs.spaces import ObservationSpec

_CACHED_BLOCKS = 4
_RUN_FOLDER = re.compile(r"run-(?P<worker>\d+)-(?P<count>\d+)")
_ROW = np.dtype(
    [
        ("block", "i4"),
        ("row", "i4"),
        ("episode", "i4"),
        ("t", "i8"),  # -1 if the log has none
        ("action", "i8"),
        ("reward", "f8"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("unclear", "?"),  # `terminated` comes from `dones`
    ]
)


def open_rllib(source: Source, settings: ReadingSettings) -> Log:
    files = source.files
    layouts = {holds_episodes(file): file for file in files}
    if len(layouts) > 1:
        raise Unreadable(f"{layouts[True]} holds episodes, but {layouts[False]} single steps. Name one kind.")
    if True in layouts:
        return open_rllib_episodes(files, settings.policy_id)
    index, blocks, names = _index(files, settings.policy_id)
    rows_of = lru_cache(_CACHED_BLOCKS)(partial(load, policy=settings.policy_id))
    first, notes = blocks[index["block"][0]], Notes()
    with reading(first.place):
        spec = spec_of(rows_of(first).observations("obs", index["row"][:1].tolist()), notes)
    reader = _Reader(spec, blocks, rows_of)
    index = _in_order(_without_repeats(index, reader, notes))
    spans = spans_of(index["terminated"], index["truncated"], np.diff(index["episode"], append=-1) != 0)
    final = index[spans.stops - 1]
    unclear, lengths = final["unclear"] & spans.terminated, np.maximum(spans.lengths, final["t"] + 1)
    judged = judge_ends(spans[unclear], lengths[unclear], settings.time_limit_steps, notes)
    spans.terminated[unclear], spans.truncated[unclear] = judged.terminated, judged.truncated
    own = [names[episode] for episode in final["episode"].tolist()]
    repeats = rank_among_equals(final["episode"]).tolist()
    labels = [f"{name or 0}#{n}" if n else name or 0 for name, n in zip(own, repeats, strict=True)]
    unnamed = np.array([name is None for name in own])

    def read(chosen: slice, notes: Notes) -> EpisodeBlock:
        steps = reader.steps(index[spans[chosen].rows])
        return block_of(labels[chosen], steps, spans[chosen], notes, breaks_are_resets=unnamed[chosen])

    parts = block_parts(spans.lengths, spec, lambda n: blocks[index["block"][spans.starts[n]]].place, read)
    return Log("RLlib", files, spec, None, parts, notes)


def _in_order(index: np.ndarray) -> np.ndarray:
    """By episode, and within one by `t` unless that repeats."""
    by_time = index[np.lexsort((index["t"], index["episode"]))]
    repeats = by_time["episode"][1:][(np.diff(by_time["episode"]) == 0) & (np.diff(by_time["t"]) == 0)]
    return index[np.lexsort((np.where(np.isin(index["episode"], repeats), 0, index["t"]), index["episode"]))]


def _index(files: list[Path], policy: str | None) -> tuple[np.ndarray, list[Block], list[Any]]:
    """A record per row, the blocks that these point into, and the names of the episodes."""
    blocks: list[Block] = []
    records = []
    episodes: dict[tuple[Any, Any], int] = {}
    policies: set[str] = set()
    for file in files:
        for block, rows in scan(file, policy):
            with reading(block.place):
                columns = rows.scalars()
                record = _records(columns)
                blank = [None] * len(record)
                agents = columns.get("agent_index") or columns.get("agent_id") or blank
                keys = zip(columns.get("eps_id", blank), agents, strict=True)
                record["episode"] = [episodes.setdefault(key, len(episodes)) for key in keys]
                record["block"] = len(blocks)
                modules = columns.get("module_id", blank)
                policies.update(str(module) for module in set(modules) - {None})
                if policy is None and len(policies) > 1:
                    raise several_policies(sorted(policies))
                records.append(record[[policy is None or module in (None, policy) for module in modules]])
            blocks.append(block)
    if not sum(map(len, records)):
        raise Unreadable(
            f"holds no steps of the policy {policy} (dataset.policy_id)." if policy else "holds no steps."
        )
    several_agents = len({agent for _, agent in episodes}) > 1
    names = [f"{episode}/{agent}" if several_agents else episode for episode, agent in episodes]
    return np.concatenate(records), blocks, names


def _records(columns: dict[str, list[Any]]) -> np.ndarray:
    ends = "terminateds" if "terminateds" in columns else "dones"
    for key in ("actions", "rewards", ends):
        if key not in columns:
            raise Unreadable(f"has no `{key}`" + (" and no `terminateds`." if key == "dones" else "."))
    count = len(columns["rewards"])
    for key, column in columns.items():
        if len(column) != count:
            raise Unreadable(f"has {len(column)} of `{key}` for {count} rewards.")
    record = np.zeros(count, _ROW)
    record["row"] = np.arange(count)
    record["t"] = per_step(columns["t"], "t") if "t" in columns else -1
    record["action"] = discrete_actions(columns["actions"])
    record["reward"] = per_step(columns["rewards"], "rewards")
    record["terminated"] = flags(columns[ends], ends)
    if "truncateds" in columns:
        record["truncated"] = flags(columns["truncateds"], "truncateds")
        if ends == "dones":
            record["terminated"] &= ~record["truncated"]
    record["unclear"] = ends == "dones" and "truncateds" not in columns
    return record


@dataclass(frozen=True)
class _Reader:
    spec: ObservationSpec
    blocks: list[Block]
    rows_of: Callable[[Block], Rows]

    def steps(self, records: np.ndarray) -> Steps:
        runs = []
        for run in np.split(records, np.flatnonzero(np.diff(records["block"])) + 1):
            block = self.blocks[run["block"][0]]
            with reading(block.place):
                rows = self.rows_of(block)
                now, after = (
                    leaves_of(rows.observations(key, run["row"].tolist()), self.spec) for key in OBSERVATIONS
                )
            runs.append(Steps(now, run["action"], run["reward"], after))
        return join_steps(runs)


def _without_repeats(index: np.ndarray, reader: _Reader, notes: Notes) -> np.ndarray:
    """Without a row limit per file, each of a worker's folders starts with all that its last one held."""
    folders: dict[tuple[Path, int, int], list[int]] = defaultdict(list)
    for number, block in enumerate(reader.blocks):
        if match := _RUN_FOLDER.fullmatch(block.file.parent.name):
            folders[block.file.parent.parent, int(match["worker"]), int(match["count"])].append(number)
    repeated: list[int] = []
    for _, keys in groupby(sorted(folders), lambda key: key[:2]):
        for earlier, later in pairwise(folders[key] for key in keys):
            old, new = (index[np.isin(index["block"], blocks)] for blocks in (earlier, later))
            if 0 < len(old) < len(new) and _starts_with(new, old, reader):
                repeated += earlier
                notes.drop(REPEATED, len(old))
    return index[~np.isin(index["block"], repeated)]


def _starts_with(new: np.ndarray, old: np.ndarray, reader: _Reader) -> bool:
    new = new[: len(old)]
    if any(
        (new[key] != old[key]).any() for key in ("episode", "action", "reward", "terminated", "truncated")
    ):
        return False
    first, second = (reader.steps(rows[[0, -1]]).observations for rows in (old, new))
    return all(map(np.array_equal, first, second))
