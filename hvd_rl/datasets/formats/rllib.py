"""RLlib's logs of transitions. Files cut through episodes, so opening indexes the rows by episode."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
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
from hvd_rl.datasets.notes import NO_SUCCESSOR, REPEATED, Notes
from hvd_rl.datasets.spaces.box_actions import same_elements, unstated_action
from hvd_rl.datasets.steps import Spans, Steps, block_of, block_parts, join_steps, judge_ends, spans_of
from hvd_rl.datasets.values import action_rows, flags, found_propensities, per_step
from hvd_rl.specs.episodes import EpisodeBlock, rank_among_equals
from hvd_rl.specs.spaces import ActionSpec, ObservationSpec

_CACHED_BLOCKS = 4
_RUN_FOLDER = re.compile(r"run-(?P<worker>\d+)-(?P<count>\d+)")
_PROBED_ENDS = 16


@cache
def _row(action_size: int) -> np.dtype:
    fields: list[Any] = [
        ("block", "i4"),
        ("row", "i4"),
        ("episode", "i4"),
        ("t", "i8"),  # -1 if the log has none
        ("action", "f8", (action_size,)),
        ("propensity", "f4"),
        ("reward", "f8"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("unclear", "?"),  # `terminated` comes from `dones`
    ]
    return np.dtype(fields)


def open_rllib(source: Source, settings: ReadingSettings) -> Log:
    files = source.files
    layouts = {holds_episodes(file): file for file in files}
    if len(layouts) > 1:
        raise Unreadable(f"{layouts[True]} holds episodes, but {layouts[False]} single steps. Name one kind.")
    if True in layouts:
        return open_rllib_episodes(files, settings.policy_id)
    index, blocks, names, action = _index(files, settings.policy_id)
    rows_of = lru_cache(_CACHED_BLOCKS)(partial(load, policy=settings.policy_id))
    first, notes = blocks[index["block"][0]], Notes()
    with reading(first.place):
        spec = spec_of(rows_of(first).observations("obs", index["row"][:1].tolist()), notes)
    reader = _Reader(spec, blocks, rows_of, _has_propensities(index["propensity"], action, notes))
    index = _in_order(_without_repeats(index, reader, notes))
    spans = spans_of(index["terminated"], index["truncated"], np.diff(index["episode"], append=-1) != 0)
    final = index[spans.stops - 1]
    unclear, lengths = final["unclear"] & spans.terminated, np.maximum(spans.lengths, final["t"] + 1)
    resets, limit = _ends_hold_resets(index, spans, reader), settings.time_limit_steps
    if resets and action and not limit:
        limit = _evident_limit(lengths, unclear, notes)
    judged = judge_ends(spans[unclear], lengths[unclear], limit, notes)
    spans.terminated[unclear], spans.truncated[unclear] = judged.terminated, judged.truncated
    if resets:
        notes.drop(NO_SUCCESSOR, spans.truncated.sum())
        spans = replace(spans, stops=spans.stops - spans.truncated, truncated=np.zeros(len(spans), bool))
        spans, final = spans[spans.lengths > 0], final[spans.lengths > 0]
    own = [names[episode] for episode in final["episode"].tolist()]
    repeats = rank_among_equals(final["episode"]).tolist()
    labels = [f"{name or 0}#{n}" if n else name or 0 for name, n in zip(own, repeats, strict=True)]
    unnamed = np.array([name is None for name in own])

    def read(chosen: slice, notes: Notes) -> EpisodeBlock:
        steps = reader.steps(index[spans[chosen].rows])
        return block_of(labels[chosen], steps, spans[chosen], notes, breaks_are_resets=unnamed[chosen])

    parts = block_parts(spans.lengths, spec, lambda n: blocks[index["block"][spans.starts[n]]].place, read)
    return Log("RLlib", files, spec, action, parts, notes)


def _has_propensities(logged: np.ndarray, action: ActionSpec | None, notes: Notes) -> bool:
    """RLlib writes 1 for a policy that explores without a distribution, as DQN does, which is not the truth."""
    if np.isnan(logged).all() or (logged == 1).all():
        return False
    return found_propensities(lambda: logged, len(logged), action, notes, "action_prob") is not None


def _ends_hold_resets(index: np.ndarray, spans: Spans, reader: "_Reader") -> bool:
    """Whether a last step's `new_obs` is the next episode's first, as in logs made from a flat buffer."""
    stops = spans.stops[:-1][(spans.terminated | spans.truncated)[:-1]][:_PROBED_ENDS]
    found = 0
    for stop in stops:
        steps = reader.steps(index[stop - 1 : stop + 1])
        pairs = list(zip(steps.observations, steps.next_observations, strict=True))
        moved = not all(np.array_equal(now[0], after[0]) for now, after in pairs)
        found += moved and all(np.array_equal(now[1], after[0]) for now, after in pairs)
    # Among a few discrete states, an episode may by chance end where the next begins.
    floats = any(field.dtype == "float32" for field in reader.spec.fields)
    return found > len(stops) * (0.5 if floats else 0.9) and found >= (1 if floats else 8)


def _evident_limit(lengths: np.ndarray, unclear: np.ndarray, notes: Notes) -> int | None:
    """A step whose successor is lost and whose end is in doubt can only be left out."""
    longest = int(lengths.max())
    if longest < 2 or unclear.sum() < 3 or (lengths[unclear] != longest).any():
        return None
    notes.warn(
        f"Every episode is `done` after {longest} steps, which looks like a time limit, and its last `new_obs` is "
        f"the next episode's first. Those steps are left out. To confirm that, set dataset.time_limit_steps="
        f"{longest}; if they ended the task, set a greater one."
    )
    return longest


def _in_order(index: np.ndarray) -> np.ndarray:
    """By episode, and within one by `t` unless that repeats."""
    by_time = index[np.lexsort((index["t"], index["episode"]))]
    repeats = by_time["episode"][1:][(np.diff(by_time["episode"]) == 0) & (np.diff(by_time["t"]) == 0)]
    return index[np.lexsort((np.where(np.isin(index["episode"], repeats), 0, index["t"]), index["episode"]))]


def _index(
    files: list[Path], policy: str | None
) -> tuple[np.ndarray, list[Block], list[Any], ActionSpec | None]:
    """A record per row, the blocks that these point into, the names of the episodes, and a Box's spec."""
    shape, floats = None, False
    blocks: list[Block] = []
    records = []
    episodes: dict[tuple[Any, Any], int] = {}
    policies: set[str] = set()
    for file in files:
        for block, rows in scan(file, policy):
            with reading(block.place):
                columns = rows.scalars()
                record, actions = _records(columns)
                if not len(record):
                    continue
                shape = actions.shape[1:] if shape is None else shape
                if not same_elements(shape, actions.shape[1:]):
                    raise Unreadable(f"has actions of shape {list(actions.shape[1:])}, after {list(shape)}.")
                floats |= actions.dtype.kind == "f"
                record["propensity"] = rows.propensities(len(record))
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
    index = np.concatenate(records)
    return index, blocks, names, unstated_action(shape or (), float if floats else int, [index["action"]])


def _records(columns: dict[str, list[Any]]) -> tuple[np.ndarray, np.ndarray]:
    """And the actions as they are stored."""
    ends = "terminateds" if "terminateds" in columns else "dones"
    for key in ("actions", "rewards", ends):
        if key not in columns:
            raise Unreadable(f"has no `{key}`" + (" and no `terminateds`." if key == "dones" else "."))
    count = len(columns["rewards"])
    for key, column in columns.items():
        if len(column) != count:
            raise Unreadable(f"has {len(column)} of `{key}` for {count} rewards.")
    actions = action_rows(columns["actions"])
    record = np.zeros(count, _row(math.prod(actions.shape[1:])))
    record["row"] = np.arange(count)
    record["t"] = per_step(columns["t"], "t") if "t" in columns else -1
    record["action"] = actions.reshape(record["action"].shape)
    record["reward"] = per_step(columns["rewards"], "rewards")
    record["terminated"] = flags(columns[ends], ends)
    if "truncateds" in columns:
        record["truncated"] = flags(columns["truncateds"], "truncateds")
        if ends == "dones":
            record["terminated"] &= ~record["truncated"]
    record["unclear"] = ends == "dones" and "truncateds" not in columns
    return record, actions


@dataclass(frozen=True)
class _Reader:
    spec: ObservationSpec
    blocks: list[Block]
    rows_of: Callable[[Block], Rows]
    has_propensities: bool

    def steps(self, records: np.ndarray) -> Steps:
        runs = []
        for run in np.split(records, np.flatnonzero(np.diff(records["block"])) + 1):
            block = self.blocks[run["block"][0]]
            with reading(block.place):
                rows = self.rows_of(block)
                now, after = (
                    leaves_of(rows.observations(key, run["row"].tolist()), self.spec) for key in OBSERVATIONS
                )
            logged = run["propensity"] if self.has_propensities else None
            runs.append(Steps(now, run["action"], run["reward"], after, propensities=logged))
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
