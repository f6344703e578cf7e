"""Statistics of played episodes."""

import math
from typing import Any

import numpy as np

from hvd_rl.actors.trial import PlayedEpisode


def episode_statistics(episodes: list[PlayedEpisode], info_keys: list[str]) -> dict[str, float]:
    scores = [episode.score for episode in episodes]
    return {
        "return": float(np.mean(scores)),
        "return_std": float(np.std(scores)),
        "length": float(np.mean([episode.length for episode in episodes])),
        "capped": sum(episode.capped for episode in episodes),
    } | info_means(episodes, info_keys)


def info_means(episodes: list[Any], keys: list[str]) -> dict[str, float]:
    """Of the episodes whose last `info` had the key."""
    found = {key: [e.info[i] for e in episodes if math.isfinite(e.info[i])] for i, key in enumerate(keys)}
    return {f"info/{key}": float(np.mean(values)) for key, values in found.items() if values}
