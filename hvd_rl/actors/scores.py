"""Turns the results of episodes into metrics."""

import numpy as np

from hvd_rl.actors.evaluation import PlayedEpisode
from hvd_rl.actors.games.evaluation import SNAPSHOTS


def scored(episodes: list[PlayedEpisode]) -> list[PlayedEpisode]:
    """Returns those that count for an evaluation's return. Snapshots change, so returns against them do not compare."""
    return [episode for episode in episodes if episode.opponent != SNAPSHOTS]


def episode_statistics(episodes: list[PlayedEpisode], info_keys: list[str]) -> dict[str, float]:
    """Returns an evaluation's metrics, by their names without the prefix `eval/`."""
    episodes = scored(episodes)
    scores = [episode.score for episode in episodes]
    infos = np.reshape([episode.info for episode in episodes], (len(episodes), len(info_keys)))
    return {
        "return": float(np.mean(scores)),
        "return_std": float(np.std(scores)),
        "length": float(np.mean([episode.length for episode in episodes])),
        "capped": sum(episode.capped for episode in episodes),
        **info_column_means(infos, info_keys),
    }


def info_column_means(infos: np.ndarray, keys: list[str]) -> dict[str, float]:
    """Returns each key's mean over the episodes whose last `info` had it. `infos` is [episode, key]."""
    means = {}
    for key, column in zip(keys, infos.T, strict=True):
        present = column[np.isfinite(column)]
        if len(present):
            means[f"info/{key}"] = float(present.mean())
    return means
