"""Builds the recipe of the env that a config names. It is apart from recipe.py, since an actor imports no config."""

from hvd_rl.config.settings import Config
from hvd_rl.envs.recipe import EnvRecipe


def env_recipe(config: Config, *, evaluation: bool = False) -> EnvRecipe:
    """Returns the recipe of the training envs, or with `evaluation` that of the evaluation envs."""
    env = config.env
    evaluation_kwargs = config.evaluation.env_kwargs if evaluation else {}
    return EnvRecipe(
        id=env.id,
        factory=env.factory,
        kwargs=env.kwargs | evaluation_kwargs,
        max_episode_steps=env.max_episode_steps,
        action_mask=env.action_mask,
        action_bounds=env.action_bounds,
        autoreset_mode=env.autoreset_mode,
        info_metrics=tuple(env.info_metrics),
        ignore_keys=tuple(env.ignore_keys),
        wrappers=[{"callable": name, "kwargs": options} for name, options in env.wrapper_calls],
        vectorized=env.vectorized,
        in_lockstep=not evaluation,
        checks_precision=config.online and config.agent.fit_units and not evaluation,
        self_play=config.self_play.snapshots > 0,
        hindsight_goals=0 if evaluation else config.replay.hindsight_goals,
    )
