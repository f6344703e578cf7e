"""The actions of a log that does not state them, from those that it took."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from hvd_rl.datasets.guards import listing
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec

MOST_ACTIONS = 65_536
_ABSENT_WARNED, _ABSENT_REFUSED = 16, 10_000
_SPARSE = 200  # actions in the range, for each one that was taken


def unstated_actions(
    name: str, taken: Mapping[int, int], warn: Callable[[str], None], *, table: bool
) -> ActionSpec:
    """For a job that has neither an env nor a policy to say which actions there are."""
    if stray := stray_warning(name, taken, refuse=True, table=table):
        warn(stray)
    if table:
        return taken_actions(taken)
    action = action_range(taken)
    if not stray and (absent := [n for n in range(action.start, max(taken)) if n not in taken]):
        warn(
            f"{name}: never takes the action {listing(absent)}, so nothing is known of it, yet the policy may "
            "choose it. If the actions start higher, set dataset.action_start and dataset.action_count."
        )
    return action


def action_range(taken: Mapping[int, int]) -> ActionSpec:
    """`taken` says how often each action was."""
    start = min(0, *taken)
    return ActionSpec(max(taken) - start + 1, start)


def taken_actions(taken: Iterable[int]) -> ActionSpec:
    """Only these. A table's numbers are codes or amounts, and those between them need not exist."""
    numbers = tuple(sorted(taken)) or (0,)
    in_a_row = numbers[-1] - numbers[0] == len(numbers) - 1
    return ActionSpec(len(numbers), numbers[0], numbers=() if in_a_row else numbers)


def stray_warning(
    name: str, taken: Mapping[int, int], *, refuse: bool = False, table: bool = False
) -> str | None:
    """Every action in the range costs an output, so one code among small numbers makes a huge network."""
    action, values = action_range(taken), sorted(taken)
    gaps = np.diff(values, prepend=action.start)
    cut, absent = int(gaps.argmax()), action.count - len(values)
    if absent < _ABSENT_WARNED or (gaps[cut] <= action.count / 2 and action.count <= _SPARSE * len(values)):
        return None
    below, above = (sum(taken[value] for value in side) for side in (values[:cut], values[cut:]))
    stray = values[cut - 1] if 0 < below < above and action.start < 0 else values[cut]
    if table and (taken[stray] > max(1, (below + above) / 100) or not below):
        return None  # codes, such as those of products
    text = (
        f"{name}: the action {stray}, in {taken[stray]:,} of {below + above:,} steps, lies far from "
        f"{'the others' if below else '0'}: the range has {action.count:,} actions, of which the log took "
        f"{len(values):,}. Correct or remove such steps, or number the actions from 0. If there are that many, "
        f"set dataset.action_count={action.count}"
        + f" dataset.action_start={action.start}" * bool(action.start)
        + "."
    )
    if refuse and absent >= _ABSENT_REFUSED:
        raise InputError(text)
    return text


def require_supported(name: str, count: int) -> None:
    if count > MOST_ACTIONS:
        raise InputError(
            f"{name}: has {count:,} actions or more, and at most {MOST_ACTIONS:,} are supported. "
            "If they are codes, number them from 0 or write them as text."
        )
