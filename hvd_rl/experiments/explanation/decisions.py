"""How two policies' decisions differ at the steps of a log."""

import itertools
from typing import NamedTuple

import numpy as np

from hvd_rl.console import number_text
from hvd_rl.ope.judged_log import JudgedLog

_MAX_ACTIONS = 12  # that a page lists
_MAX_SWITCHES = 6
_RANGES = 8  # into which a quantity is divided
_MAX_ELEMENTS = 4
# A quantity counts as changed if it moves by this share of the log's range.
SAME_QUANTITY = 0.05


class Share(NamedTuple):
    action: str
    before: float
    after: float


class Switch(NamedTuple):
    before: str
    after: str
    share: float  # of all decisions


class Difference(NamedTuple):
    """Of one action, or of one element of a Box's."""

    name: str
    shares: list[Share]
    switches: list[Switch]  # the commonest
    means: tuple[float, float] | None  # of a quantity, before and after


def is_changed(before: np.ndarray, after: np.ndarray, *, discrete: bool) -> np.ndarray:
    """Returns for each step the probability that the two decide differently."""
    if discrete:
        return 1 - np.sum(before * after, axis=1)
    return (np.abs(after - before) > 2 * SAME_QUANTITY).any(axis=1).astype(float)


def differences(log: JudgedLog, before: np.ndarray, after: np.ndarray, names: list[str]) -> list[Difference]:
    """Both policies are in the form of the logged actions. `names` are those of a Box's elements."""
    if log.action.discrete:
        return [_difference("", log.action.names, before, after, by_frequency=True)]
    steps = log.in_force
    results = []
    for index, name in enumerate(names[:_MAX_ELEMENTS]):
        values = [
            (policy * steps.action_radius + steps.action_centre)[:, index] for policy in (before, after)
        ]
        edges = np.histogram_bin_edges(np.concatenate(values), _RANGES)
        ranges = [
            f"{number_text(low, 3)} to {number_text(high, 3)}" for low, high in itertools.pairwise(edges)
        ]
        in_ranges = [np.eye(_RANGES)[edges[1:-1].searchsorted(column, side="right")] for column in values]
        difference = _difference(name, ranges, *in_ranges, by_frequency=False)
        results.append(difference._replace(means=(float(values[0].mean()), float(values[1].mean()))))
    return results


def _difference(
    name: str, actions: list[str], before: np.ndarray, after: np.ndarray, *, by_frequency: bool
) -> Difference:
    shares = [
        Share(*row) for row in zip(actions, before.mean(0).tolist(), after.mean(0).tolist(), strict=True)
    ]
    order = np.argsort([-share.before - share.after for share in shares], kind="stable")
    listed = order[:_MAX_ACTIONS] if by_frequency else np.arange(len(actions))
    rows = [shares[index] for index in listed]
    if others := [shares[index] for index in order[len(listed) :]]:
        rows.append(
            Share(f"{len(others):,} others", sum(s.before for s in others), sum(s.after for s in others))
        )
    joint = before[:, listed].T @ after[:, listed] / len(before)
    np.fill_diagonal(joint, 0)
    commonest = zip(
        *np.unravel_index(np.argsort(-joint, axis=None)[:_MAX_SWITCHES], joint.shape), strict=True
    )
    switches = [Switch(rows[old].action, rows[new].action, float(joint[old, new])) for old, new in commonest]
    return Difference(name, rows, [switch for switch in switches if switch.share >= 0.005], None)
