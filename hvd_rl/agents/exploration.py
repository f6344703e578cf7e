"""The chance of a random action at each env step of the job."""

import numpy as np

from hvd_rl.config.settings import Config


def epsilon_at(config: Config, steps: np.ndarray) -> np.ndarray:
    """A function of the job's step alone, so it is the same at any number of ranks and after a resume."""
    settings, envs = config.exploration, config.actors.envs
    if config.agent.actor_critic:
        return np.zeros(steps.shape)
    since = steps - (0 if config.agent.replay_free else config.train.warmup_env_steps)
    if settings.ladder:
        rates = 0.4 ** (1 + 7 * (steps % envs) / max(envs - 1, 1))
    else:
        done = np.clip(since / settings.decay_env_steps, 0, 1) if settings.decay_env_steps else 1.0
        rates = settings.initial_epsilon + done * (settings.final_epsilon - settings.initial_epsilon)
    # A policy that starts from trained weights has better to offer than a random warm-up.
    return np.where((since < 0) & (config.agent.initial_weights is None), 1.0, rates)
