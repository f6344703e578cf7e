"""Knows a run's episodes again in a log that has been reordered, cut, grown or saved with fewer digits.

A step's *signature* is a few random sums of its observation, action and reward, so rounding moves it only a little.
Neither ids nor signatures are proof. Another log may use the same ids, and where rows take few values, equal ones
come by chance. Leaving out such rows would bias the rest. So each rule counts only if it finds more than chance:

1. The same id on the same date, where the signatures of such pairs agree.
2. The same signature, where signatures hardly repeat.
3. Where they do repeat: as many episodes of each signature as the run has seen.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.replay.moments import Moments
from hvd_rl.replay.offline_data import OfflineData
from hvd_rl.runs.array_files import gathered_rows
from hvd_rl.runs.seen_episodes import SeenLog
from hvd_rl.specs.rows import NO_STEP

_SUMS = 4
_MAX_ELEMENTS = 256  # of each of an observation's arrays
_BLOCK_STEPS = 1 << 16
_MAX_STEPS = 5_000_000  # of a larger log, only the episodes' first and last steps are looked at
# Distances between signatures, in deviations. The widest allows for rounding to two or three digits.
_TOLERANCES = (0.03, 0.01, 3e-3, 1e-3, 1e-4, 1e-5)
_MAX_CHANCE = 0.02  # of a match, for signatures that hardly repeat
_MAX_TWINS = 3


class Recognized(NamedTuple):
    is_seen: np.ndarray  # [episodes]
    by_count: int = 0  # how many of them were found by the third rule, and so may not be the same ones


class _Steps(NamedTuple):
    """Some steps of a shard. Each array is [steps]."""

    slots: np.ndarray
    episode: np.ndarray
    is_first: np.ndarray
    is_last: np.ndarray

    @classmethod
    def of(cls, data: OfflineData) -> "_Steps":
        slots = np.flatnonzero(data.shard.arrays["kind"] != NO_STEP)
        is_first = np.diff(slots, prepend=-2) > 1
        return cls(slots, is_first.cumsum() - 1, is_first, np.roll(is_first, -1))

    def anchors(self) -> "_Steps":
        return _Steps(*(array[self.is_first | self.is_last] for array in self))


def record_episodes(data: OfflineData, is_seen: np.ndarray | bool, ranks: Ranks) -> SeenLog:
    """Returns the anchors of every rank's shard, for whose rows `is_seen` is given. This is a collective."""
    anchors = _Steps.of(data).anchors()
    elements = _element_names(data)
    moments = Moments(*np.zeros((3, len(elements))))
    for start in range(0, len(anchors.slots), _BLOCK_STEPS):
        moments = moments.merged(
            Moments.of_present(_values(data, anchors.slots[start : start + _BLOCK_STEPS]))
        )
    moments = moments.over_ranks(ranks)
    scales = np.where(
        moments.deviation > 1e-6 * np.abs(moments.mean), moments.deviation, 1 + np.abs(moments.mean)
    )
    projection = np.random.default_rng(0).normal(size=(len(elements), _SUMS)) / scales[:, None]
    projection /= np.sqrt(len(elements))
    dates = data.dates
    rows = {
        "signatures": _signatures(data, anchors.slots, elements, moments.mean, projection),
        "id_hashes": data.shard.arrays["id_hash"][anchors.slots],
        "dates": np.full(len(anchors.slots), np.nan) if dates is None else dates[anchors.slots],
        "is_first": anchors.is_first,
        "is_seen": np.broadcast_to(is_seen, data.rows + 1)[anchors.slots],
    }
    return SeenLog(data.dataset.fingerprint, elements, moments.mean, projection, **gathered_rows(ranks, rows))


def recognize(data: OfflineData, seen: SeenLog) -> Recognized:
    """Returns which of the log's episodes are among the seen ones, or hold a part of one."""
    steps = _Steps.of(data)
    if len(steps.slots) > _MAX_STEPS:
        steps = steps.anchors()
    signatures = _signatures(data, steps.slots, seen.elements, seen.mean, seen.projection)
    dates = None if data.dates is None or np.isnan(seen.dates).any() else data.dates[steps.slots]
    is_seen = np.zeros(steps.episode[-1] + 1, bool)

    # 1. By id.
    found, anchors = _same_ids(data.shard.arrays["id_hash"][steps.slots], dates, steps.is_first, seen)
    agrees = _are_near(signatures[found], seen.signatures[anchors])
    chance = _are_near(signatures[found], np.roll(seen.signatures[anchors], 1, axis=0)).sum() / max(
        1, len(found)
    )
    is_left = np.ones(len(seen.dates), bool)  # of the anchors
    is_candidate = np.ones(len(steps.slots), bool)
    if _exceeds_chance(agrees.sum(), len(found), chance):
        is_seen[steps.episode[found[seen.is_seen[anchors]]]] = True
        is_left = ~np.isin(seen.id_hashes, seen.id_hashes[anchors[agrees]])
        is_candidate = ~np.isin(steps.episode, steps.episode[found[agrees]])
    if not (is_left & seen.is_seen).any() or not is_candidate.any():
        return Recognized(is_seen)

    # 2. By signature, with the date as a further sum where that is needed to tell steps apart.
    points = [(seen.signatures, signatures)]
    if dates is not None and np.ptp(seen.dates):
        scaled = [(times - seen.dates.mean()) / seen.dates.std() for times in (seen.dates, dates)]
        points.append((np.c_[seen.signatures, scaled[0]], np.c_[signatures, scaled[1]]))
    for anchor_points, step_points in points:
        matches = _same_signatures(anchor_points, is_left & seen.is_seen, step_points[is_candidate])
        if matches is not None:
            is_seen[steps.episode[is_candidate][matches]] = True
            return Recognized(is_seen)

    # 3. By count.
    firsts = is_candidate & steps.is_first
    first_anchors = is_left & seen.is_first
    found = _same_counts(anchor_points[first_anchors], seen.is_seen[first_anchors], step_points[firsts])
    is_seen[steps.episode[firsts][found]] = True
    return Recognized(is_seen, by_count=len(found))


def _same_ids(
    id_hashes: np.ndarray, dates: np.ndarray | None, is_first: np.ndarray, seen: SeenLog
) -> tuple[np.ndarray, np.ndarray]:
    """Returns pairs of a step and an anchor with one id, which have one date or else are both first steps."""
    if dates is None:
        steps = np.flatnonzero(is_first)
        anchors = np.flatnonzero(seen.is_first)
        keys = [id_hashes[steps], seen.id_hashes[anchors]]
    else:
        steps = np.arange(len(dates))
        anchors = np.arange(len(seen.dates))
        # To the minute, since a spreadsheet drops the seconds.
        keys = [ids + 1j * (times // 60) for ids, times in [(id_hashes, dates), (seen.id_hashes, seen.dates)]]
    order = np.argsort(keys[1], kind="stable")
    nearest = order[np.searchsorted(keys[1][order], keys[0]).clip(max=len(order) - 1)]
    is_same = keys[1][nearest] == keys[0]
    return steps[is_same], anchors[nearest[is_same]]


def _same_signatures(anchors: np.ndarray, is_left: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
    """Returns the steps that have the signature of an anchor that `is_left`, or None if signatures repeat too much."""
    distinct, anchor_of, counts = np.unique(anchors, axis=0, return_inverse=True, return_counts=True)
    distances, neighbours = KDTree(distinct).query(
        distinct, _MAX_TWINS + 2, distance_upper_bound=_TOLERANCES[0]
    )
    for tolerance in _TOLERANCES:
        twins = np.sum(np.append(counts, 0)[neighbours] * (distances <= tolerance), axis=1)[anchor_of] - 1
        is_rare = twins <= _MAX_TWINS
        # How often another log of this size would hold one of the rare signatures, after Good and Turing.
        chance = twins[is_rare].sum() / max(1, is_rare.sum()) * max(1, len(steps) / len(anchors))
        if chance > _MAX_CHANCE or is_rare.mean() < 0.4:  # All episodes may begin alike.
            continue
        wanted = anchors[is_rare & is_left]
        if not len(wanted):
            return None
        step_distances, nearest = KDTree(wanted).query(steps, distance_upper_bound=tolerance)
        found = np.flatnonzero(np.isfinite(step_distances))
        is_linked = _exceeds_chance(
            len(np.unique(nearest[found])), len(wanted), 2 * chance + 1 / len(anchors)
        )
        return found if is_linked else found[:0]
    return None


def _same_counts(anchors: np.ndarray, is_seen: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Returns as many of the `firsts` of each signature as were seen, if the log seems to hold the anchors."""
    if not len(anchors):
        return np.zeros(0, int)
    distinct, anchor_of, counts = np.unique(anchors, axis=0, return_inverse=True, return_counts=True)
    _, nearest = KDTree(distinct).query(firsts, distance_upper_bound=_TOLERANCES[-1])
    counts_here = np.bincount(nearest, minlength=len(distinct) + 1)[:-1]
    is_single = counts == 1
    rate = 2 * (np.sum(counts == 2) + 1) / max(1, is_single.sum()) * len(firsts) / len(anchors)
    singles_return = _exceeds_chance(
        np.count_nonzero(counts_here[is_single]), is_single.sum(), -np.expm1(-1.2 * rate)
    )
    if not (singles_return or (counts_here >= counts).all()):
        return np.zeros(0, int)
    order = np.argsort(nearest, kind="stable")
    rank_in_signature = np.arange(len(order)) - np.searchsorted(nearest[order], nearest[order])
    return order[rank_in_signature < np.bincount(anchor_of, is_seen, len(distinct) + 1)[nearest[order]]]


def _exceeds_chance(hits: int | np.integer, trials: int, chance: float) -> bool:
    chance = min(chance, 1)
    return bool(hits > trials * chance + 4 * np.sqrt(trials * chance * (1 - chance)) + 1)


def _are_near(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.linalg.norm(first - second, axis=1) <= _TOLERANCES[0]


# Signatures


def _chosen_elements(size: int) -> np.ndarray:
    return np.unique(np.linspace(0, size - 1, _MAX_ELEMENTS).astype(int))


def _element_names(data: OfflineData) -> list[str]:
    """Names what `_values` returns, so that a log with further categories has the same signatures."""
    spec = data.task.observation
    if spec.features:
        names = [f"feature {name}" for feature in spec.features for name in feature.element_names]
    else:
        names = [
            f"{field.name}[{i}]" for field in spec.fields for i in _chosen_elements(int(np.prod(field.shape)))
        ]
    action = data.task.action
    if action.labels:
        return [*names, *(f"action {label}" for label in action.labels[:_MAX_ELEMENTS]), "reward"]
    return [*names, *(f"action[{index}]" for index in range(int(np.prod(action.field.shape)))), "reward"]


def _values(data: OfflineData, slots: np.ndarray) -> np.ndarray:
    """Returns [steps, elements]: the observation from which each step was taken, its action and its reward."""
    arrays = data.shard.arrays
    spec = data.task.observation
    columns = []
    for field in spec.fields:
        flat = arrays[field.name].reshape(len(arrays["kind"]), -1)
        elements = np.arange(flat.shape[1]) if spec.features else _chosen_elements(flat.shape[1])
        columns.append(flat[np.ix_(slots - 1, elements)])
    actions = arrays["action"][slots].reshape(len(slots), -1)
    labels = data.task.action.labels[:_MAX_ELEMENTS]
    columns += [actions == np.arange(len(labels)) if labels else actions, arrays["reward"][slots, None]]
    return np.concatenate(columns, axis=1, dtype=np.float64)


def _signatures(
    data: OfflineData, slots: np.ndarray, elements: list[str], mean: np.ndarray, projection: np.ndarray
) -> np.ndarray:
    """Returns [steps, sums]. A missing value counts as the mean, and an element that the log lacks as 0."""
    position = {name: index for index, name in enumerate(_element_names(data))}
    columns = [position.get(name, -1) for name in elements]
    signatures = np.zeros((len(slots), _SUMS), np.float32)
    for start in range(0, len(slots), _BLOCK_STEPS):
        block = slice(start, start + _BLOCK_STEPS)
        values = np.pad(_values(data, slots[block]), [(0, 0), (0, 1)])[:, columns]
        signatures[block] = np.nan_to_num(values - mean) @ projection
    return signatures
