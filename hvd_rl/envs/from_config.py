"""The recipe of the env that a config names. It is apart from the recipe, since an actor imports no config."""

from hvd_rl.config.settings import Config
from hvd_rl.envs.recipe import EnvRecipe


def env_recipe(config: Config, *, evaluation: bool = False) -> EnvRecipe:
    env = config.env
    kwargs = env.kwargs | (config.evaluation.env_kwargs if evaluation else {})
    return EnvRecipe(
        env.id,
        env.factory,
        kwargs,
        env.max_episode_steps,
        env.action_mask,
        tuple(env.info_metrics),
        tuple(env.ignore_keys),
        frame_stack_given=bool(env.frame_stack or config.dataset.paths or config.agent.initial_weights),
        wrappers=[{"callable": name, "kwargs": options} for name, options in env.wrapper_calls],
        vectorized=env.vectorized,
        in_lockstep=not evaluation,
    )
