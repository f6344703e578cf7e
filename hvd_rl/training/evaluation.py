"""Plays the evaluation episodes, which the ranks share."""

import math
from typing import Any

import numpy as np

from hvd_rl.actors.group import Chooser
from hvd_rl.actors.trial import PlayedEpisode, Trial
from hvd_rl.config.settings import Config
from hvd_rl.training.envs import Envs
from hvd_rl.training.team import Team


def play_episodes(config: Config, envs: Envs, choose: Chooser, team: Team) -> list[PlayedEpisode]:
    """Every evaluation of a run plays the same seeds, so that its scores can be compared."""

    def play() -> list[PlayedEpisode]:
        if envs.evaluation is None:
            return []
        settings = config.evaluation
        trial = Trial(
            envs.evaluation, choose, envs.episodes, settings.epsilon, settings.max_episode_steps, config.seed
        )
        envs.evaluation.run(trial, team.cancel)
        return trial.episodes

    return sorted(PlayedEpisode(*fields) for own in team.ranks.gather(team.together(play)) for fields in own)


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
