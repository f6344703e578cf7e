"""The discrete actions that a log's steps imply. `action_counts` always says how often each was taken."""

from collections.abc import Iterable, Mapping

import numpy as np

from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec

MOST_ACTIONS = 65_536
# How many actions of the range a log may never take before a stray one is warned of, and before it is refused.
_ABSENT_WARNED = 16
_ABSENT_REFUSED = 10_000
_SPARSE = 200  # actions in the range, for each one that was taken


def action_range(action_counts: Mapping[int, int]) -> ActionSpec:
    """Returns all actions up to the highest that was taken, from 0 or from the lowest if that is negative."""
    start = min(0, *action_counts)
    return ActionSpec(max(action_counts) - start + 1, start)


def taken_actions(taken: Iterable[int]) -> ActionSpec:
    """Returns only these actions. A table's numbers are codes or amounts, so those between need not exist."""
    numbers = tuple(sorted(taken)) or (0,)
    consecutive = numbers[-1] - numbers[0] == len(numbers) - 1
    return ActionSpec(len(numbers), numbers[0], numbers=() if consecutive else numbers)


def stray_warning(
    name: str, action_counts: Mapping[int, int], *, refuse: bool = False, table: bool = False
) -> str | None:
    """Returns a warning if an action lies far from the others. With `refuse`, raises it if it lies very far.

    Every action in the range costs an output, so one code among small numbers makes a huge network.
    """
    action = action_range(action_counts)
    taken = sorted(action_counts)
    absent = action.count - len(taken)
    gaps = np.diff(taken, prepend=action.start)
    widest = int(gaps.argmax())
    evenly_spread = gaps[widest] <= action.count / 2 and action.count <= _SPARSE * len(taken)
    if absent < _ABSENT_WARNED or evenly_spread:
        return None

    steps_below = sum(action_counts[number] for number in taken[:widest])
    steps_above = sum(action_counts[number] for number in taken[widest:])
    steps = steps_below + steps_above
    stray_is_below = 0 < steps_below < steps_above and action.start < 0
    stray = taken[widest - 1] if stray_is_below else taken[widest]
    if table and (action_counts[stray] > max(1, steps / 100) or not steps_below):
        return None  # these are codes, such as those of products

    settings = f"dataset.action_count={action.count}"
    if action.start:
        settings += f" dataset.action_start={action.start}"
    text = (
        f"{name}: the action {stray}, in {action_counts[stray]:,} of {steps:,} steps, lies far from "
        f"{'the others' if steps_below else '0'}: the range has {action.count:,} actions, of which the log took "
        f"{len(taken):,}. Correct or remove such steps, or number the actions from 0. If there are that many, "
        f"set {settings}."
    )
    if refuse and absent >= _ABSENT_REFUSED:
        raise InputError(text)
    return text


def require_supported(name: str, count: int) -> None:
    """Raises an InputError if the dataset has more actions than a network can have outputs."""
    if count > MOST_ACTIONS:
        raise InputError(
            f"{name}: has {count:,} actions or more, and at most {MOST_ACTIONS:,} are supported. "
            "If they are codes, number them from 0 or write them as text."
        )
