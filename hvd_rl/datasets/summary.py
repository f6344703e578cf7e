"""What a dataset holds, in figures."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.spaces.action_range import stray_warning
from hvd_rl.specs.episodes import EpisodeBlock


def summarize(dataset: Dataset, blocks: Iterable[EpisodeBlock]) -> dict[str, Any]:
    """Plain data for JSON. The pieces of an episode with holes count as one episode."""
    pieces = []
    actions: Counter[int] = Counter()
    amounts = []
    with_propensities = True
    terminated = truncated = 0
    lowest, highest = np.inf, -np.inf
    for block in blocks:
        steps, counts = block.transition_steps, block.lengths - block.leads
        rewards = block.rewards[steps]
        pieces.append((block.ids, counts, np.add.reduceat(rewards.astype(float), counts.cumsum() - counts)))
        if dataset.continuous:
            amounts.append(block.actions[steps].reshape(len(rewards), -1))
        else:
            actions.update(block.actions[steps].tolist())
        with_propensities &= block.propensities is not None
        terminated += int(block.terminated.sum())
        truncated += int(block.truncated.sum())
        lowest, highest = min(lowest, float(rewards.min())), max(highest, float(rewards.max()))
    ids, counts, sums = map(np.concatenate, zip(*pieces, strict=True))
    numbers: dict[int | str, int] = {}
    episode = np.array([numbers.setdefault(name, len(numbers)) for name in ids.tolist()])
    lengths, returns = np.bincount(episode, counts).astype(int), np.bincount(episode, sums)
    spec, stated = dataset.observation_spec, dataset.action_spec
    box = _box(dataset, np.concatenate(amounts)) if amounts else None
    stated = None if box else stated
    known = stated.numbers or range(stated.start, stated.start + stated.count) if stated else sorted(actions)
    if (
        actions
        and not stated
        and (stray := stray_warning(dataset.name, actions, table=dataset.format == "table"))
        and stray not in dataset.warnings
    ):
        dataset.warnings.append(stray)
    return {
        "format": dataset.format,
        "episodes": len(lengths),
        "transitions": int(lengths.sum()),
        "terminated": terminated,
        "truncated": truncated,
        "unfinished": len(lengths) - terminated - truncated,
        "episode_length": _spread(lengths),
        "return": _spread(returns),
        "reward": {"min": lowest, "max": highest, "sum": float(returns.sum())},
        "action_count": stated.count if stated else None,
        "action_counts": {
            stated.labels[action] if stated and stated.labels else str(action): actions[action]
            for action in known
        },
        "continuous_actions": box,
        "propensities": with_propensities,
        "observation": {
            field.name: {"shape": list(field.shape), "dtype": field.dtype} for field in spec.fields
        },
        "features": [
            {"name": feature.name, "categories": list(feature.categories)} for feature in spec.features
        ],
        "frame_stack": dataset.frame_stack,
        "masked": dataset.masked or dataset.mask_field is not None,
        "missing": dict(dataset.missing),
        "dropped": dict(dataset.dropped),
        "warnings": list(dataset.warnings),
        "fingerprint": dataset.fingerprint,
    }


def _box(dataset: Dataset, actions: np.ndarray) -> dict[str, Any]:
    """`low` and `high` are None where the dataset states no bound."""
    stated = dataset.action_spec
    assert stated is not None
    low, high = (
        [bound if np.isfinite(bound) else None for bound in side] for side in (stated.low, stated.high)
    )
    elements = [_spread(element.astype(float)) for element in actions.T]
    normalized = dataset.actions_normalized
    return {
        "shape": list(stated.shape),
        "low": low,
        "high": high,
        "normalized": normalized,
        "elements": elements,
    }


def _spread(array: np.ndarray) -> dict[str, float]:
    return {
        "mean": float(array.mean()),
        "std": float(array.std()),
        "min": array.min().item(),
        "median": float(np.median(array)),
        "max": array.max().item(),
    }
