"""Indexes RLlib's files of steps: one record for each step, with all but its observations.

Files cut through episodes and mix them, so only such an index can put the steps in order.
"""

import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.datasets.formats.rllib.blocks import Block, scan, several_policies
from hvd_rl.datasets.guards import Unreadable, reading
from hvd_rl.datasets.spaces.box_actions import same_elements, unstated_action
from hvd_rl.datasets.values import action_rows, flags, per_step
from hvd_rl.specs.spaces import ActionSpec


class Index(NamedTuple):
    records: np.ndarray  # of `_record_dtype`, in the files' order
    blocks: list[Block]
    episode_names: list[int | str | None]  # None in a log without `eps_id`
    action: ActionSpec | None  # a Box, or None for discrete actions


@cache
def _record_dtype(action_size: int) -> np.dtype:
    fields: list[Any] = [
        ("block", "i4"),  # a position in `Index.blocks`
        ("row", "i4"),  # within that block
        ("episode", "i4"),  # a position in `Index.episode_names`
        ("t", "i8"),  # -1 if the log has none
        ("action", "f8", (action_size,)),
        ("propensity", "f4"),
        ("reward", "f8"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("unclear", "?"),  # `terminated` comes from `dones`, so it may be a time limit
    ]
    return np.dtype(fields)


def index_steps(files: list[Path], policy: str | None) -> Index:
    """Returns the index of the policy's steps. With no `policy`, refuses a log that has several."""
    blocks: list[Block] = []
    block_records = []
    episode_numbers: dict[tuple[Any, Any], int] = {}  # by episode id and agent
    policies: set[str] = set()
    action_shape = None
    has_float_actions = False
    for file in files:
        for block, loaded in scan(file, policy):
            with reading(block.place):
                columns = loaded.scalars()
                _require_step_columns(columns)
                actions = action_rows(columns["actions"])
                records = _records(columns, actions)
                if not len(records):
                    continue
                if action_shape is None:
                    action_shape = actions.shape[1:]
                if not same_elements(action_shape, actions.shape[1:]):
                    raise Unreadable(
                        f"has actions of shape {list(actions.shape[1:])}, after {list(action_shape)}."
                    )
                has_float_actions |= actions.dtype.kind == "f"
                records["propensity"] = loaded.propensities(len(records))
                records["block"] = len(blocks)

                absent = [None] * len(records)
                agents = columns.get("agent_index") or columns.get("agent_id") or absent
                keys = zip(columns.get("eps_id", absent), agents, strict=True)
                records["episode"] = [episode_numbers.setdefault(key, len(episode_numbers)) for key in keys]

                modules = columns.get("module_id", absent)
                policies.update(str(module) for module in set(modules) - {None})
                if policy is not None:
                    records = records[[module in (None, policy) for module in modules]]
                elif len(policies) > 1:
                    raise several_policies(sorted(policies))
                block_records.append(records)
            blocks.append(block)
    if not sum(map(len, block_records)):
        raise Unreadable(
            f"holds no steps of the policy {policy} (dataset.policy_id)." if policy else "holds no steps."
        )

    several_agents = len({agent for _, agent in episode_numbers}) > 1
    names = [f"{episode}/{agent}" if several_agents else episode for episode, agent in episode_numbers]
    records = np.concatenate(block_records)
    action = unstated_action(action_shape or (), float if has_float_actions else int, [records["action"]])
    return Index(records, blocks, names, action)


def _require_step_columns(columns: dict[str, list[Any]]) -> None:
    for key in ("actions", "rewards"):
        if key not in columns:
            raise Unreadable(f"has no `{key}`.")
    if "terminateds" not in columns and "dones" not in columns:
        raise Unreadable("has no `dones` and no `terminateds`.")
    count = len(columns["rewards"])
    for key, column in columns.items():
        if len(column) != count:
            raise Unreadable(f"has {len(column)} of `{key}` for {count} rewards.")


def _records(columns: dict[str, list[Any]], actions: np.ndarray) -> np.ndarray:
    """Returns a block's records, as far as its own columns fill them in."""
    count = len(columns["rewards"])
    records = np.zeros(count, _record_dtype(math.prod(actions.shape[1:])))
    records["row"] = np.arange(count)
    records["t"] = per_step(columns["t"], "t") if "t" in columns else -1
    records["action"] = actions.reshape(records["action"].shape)
    records["reward"] = per_step(columns["rewards"], "rewards")
    end_key = "terminateds" if "terminateds" in columns else "dones"
    records["terminated"] = flags(columns[end_key], end_key)
    if "truncateds" in columns:
        records["truncated"] = flags(columns["truncateds"], "truncateds")
    if end_key == "dones":
        records["terminated"] &= ~records["truncated"]
        records["unclear"] = "truncateds" not in columns
    return records
