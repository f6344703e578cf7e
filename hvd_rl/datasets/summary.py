"""What a dataset holds, in figures."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from hvd_rl.datasets.dataset import Dataset
from hvd_rl.specs.episodes import Episode


def summarize(dataset: Dataset, episodes: Iterable[Episode]) -> dict[str, Any]:
    """Plain data for JSON. The pieces of an episode with holes count as one episode."""
    lengths: Counter[int | str] = Counter()
    returns: dict[int | str, float] = {}
    actions: Counter[int] = Counter()
    terminated = truncated = 0
    lowest, highest = np.inf, -np.inf
    for episode in episodes:
        rewards = episode.rewards[episode.lead :]
        lengths[episode.id] += len(episode)
        returns[episode.id] = returns.get(episode.id, 0.0) + float(rewards.sum(dtype=np.float64))
        actions.update(episode.actions[episode.lead :].tolist())
        terminated += episode.terminated
        truncated += episode.truncated
        lowest, highest = min(lowest, float(rewards.min())), max(highest, float(rewards.max()))
    spec, stated = dataset.observation_spec, dataset.action_spec
    known = range(stated.start, stated.start + stated.count) if stated else sorted(actions)
    return {
        "format": dataset.format,
        "episodes": len(lengths),
        "transitions": lengths.total(),
        "terminated": terminated,
        "truncated": truncated,
        "unfinished": len(lengths) - terminated - truncated,
        "episode_length": _spread(lengths.values()),
        "return": _spread(returns.values()),
        "reward": {"min": lowest, "max": highest, "sum": sum(returns.values())},
        "action_count": stated.count if stated else None,
        "action_counts": {
            stated.labels[action] if stated and stated.labels else str(action): actions[action]
            for action in known
        },
        "observation": {
            field.name: {"shape": list(field.shape), "dtype": field.dtype} for field in spec.fields
        },
        "features": [
            {"name": feature.name, "categories": list(feature.categories)} for feature in spec.features
        ],
        "frame_stack": dataset.frame_stack,
        "masked": dataset.masked,
        "dropped": dict(dataset.dropped),
        "warnings": list(dataset.warnings),
        "fingerprint": dataset.fingerprint,
    }


def _spread(values: Iterable[float]) -> dict[str, float]:
    array = np.array(list(values))
    return {
        "mean": float(array.mean()),
        "std": float(array.std()),
        "min": array.min().item(),
        "median": float(np.median(array)),
        "max": array.max().item(),
    }
