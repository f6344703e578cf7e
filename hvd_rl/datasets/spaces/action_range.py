"""The discrete actions that a log's steps imply. `action_counts` always says how often each was taken."""

from collections.abc import Iterable, Mapping

import numpy as np

from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec

MOST_ACTIONS = 65_536
MOST_LEVELS = 8  # A quantity with no more different values than this may be a choice among them.
_MOST_LABELS_SHOWN = 30
_STRAY_GAP = 16  # how many actions of the range a log may never take before a stray one is refused
_SPARSE = 200  # actions in the range, for each one that was taken


def action_range(action_counts: Mapping[int, int]) -> ActionSpec:
    """Returns all actions up to the highest that was taken, from 0 or from the lowest if that is negative."""
    start = min(0, *action_counts)
    return ActionSpec(max(action_counts) - start + 1, start)


def taken_actions(taken: Iterable[int]) -> ActionSpec:
    """Returns only these actions. A log's numbers may be codes or amounts, so those between need not exist."""
    numbers = tuple(sorted(taken)) or (0,)
    consecutive = numbers[-1] - numbers[0] == len(numbers) - 1
    return ActionSpec(len(numbers), numbers[0], numbers=() if consecutive else numbers)


def stray_warning(name: str, action_counts: Mapping[int, int]) -> str | None:
    """Returns what to say if a rare action lies far from the others, as a code for a missing value does."""
    action = action_range(action_counts)
    taken = sorted(action_counts)
    absent = action.count - len(taken)
    gaps = np.diff(taken, prepend=action.start)
    widest = int(gaps.argmax())
    evenly_spread = gaps[widest] <= action.count / 2 and action.count <= _SPARSE * len(taken)
    if absent < _STRAY_GAP or evenly_spread:
        return None

    steps_below = sum(action_counts[number] for number in taken[:widest])
    steps_above = sum(action_counts[number] for number in taken[widest:])
    steps = steps_below + steps_above
    stray_is_below = 0 < steps_below < steps_above and action.start < 0
    stray = taken[widest - 1] if stray_is_below else taken[widest]
    if action_counts[stray] > max(1, steps / 100) or not steps_below:
        return None  # these are codes, such as those of products

    return (
        f"{name}: the action {stray}, in {action_counts[stray]:,} of {steps:,} steps, lies far from the others. "
        f"If it stands for a missing value, remove those steps. If it is real, {ask_for_labels(taken)}."
    )


def ask_for_labels(values: Iterable[float]) -> str:
    """Returns the advice that makes these logged numbers a choice."""
    labels = [str(np.float32(value) if value % 1 else int(value)) for value in sorted(values)]
    if len(labels) > _MOST_LABELS_SHOWN:
        return "list all actions in dataset.action_labels"
    return f"set dataset.action_labels=[{','.join(labels)}]"


def require_supported(name: str, count: int) -> None:
    """Raises an InputError if the dataset has more actions than a network can have outputs."""
    if count > MOST_ACTIONS:
        raise InputError(
            f"{name}: has {count:,} actions or more, and at most {MOST_ACTIONS:,} are supported. "
            "If they are codes, number them from 0 or write them as text."
        )
