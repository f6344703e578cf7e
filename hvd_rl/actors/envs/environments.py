"""Makes one env from its recipe: a Gymnasium id, an Atari or MinAtar game, or the user's factory."""

import contextlib
import importlib.util
import inspect
import re
import sys
from typing import Any

import gymnasium as gym

from hvd_rl.actors.envs.atari import AtariGame
from hvd_rl.actors.envs.recipe import EnvRecipe
from hvd_rl.actors.envs.space_reading import is_from_old_gym
from hvd_rl.actors.envs.wrappers import with_time_limit
from hvd_rl.errors import InputError, import_extra, missing_extra, suggestion
from hvd_rl.plugins import describe_exception, load_callable, load_module

_PORT = "Port it to Gymnasium, or wrap it in shimmy's GymV21CompatibilityV0 or GymV26CompatibilityV0."


def make_env(recipe: EnvRecipe, index: int = 0) -> gym.Env:
    """`index` numbers the env within the whole job. A factory gets it if it has an `env_index` parameter."""
    try:
        env = _from_factory(recipe, index) if recipe.factory else _from_id(recipe)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, gym.error.DependencyNotInstalled) and "box2d" in str(error).lower():
            raise InputError(missing_extra("Box2D", "box2d", f"env.id: {recipe.name}")) from None
        reason = describe_exception(error)
        raise InputError(f"{recipe.key}: making {recipe.name} failed: {reason}") from None
    if not isinstance(env, gym.Env):
        hint = f" It is from `gym`, not `gymnasium`. {_PORT}" * is_from_old_gym(env)
        raise InputError(
            f"{recipe.key}: {recipe.name} gave a {type(env).__name__}, not a gymnasium.Env.{hint}"
        )
    return with_time_limit(env, recipe.max_episode_steps) if recipe.max_episode_steps else env


def _from_factory(recipe: EnvRecipe, index: int) -> Any:
    factory = load_callable(recipe.name, recipe.key)
    own = {"env_index": index} if "env_index" in inspect.signature(factory).parameters else {}
    return factory(**own | recipe.kwargs)


def _from_id(recipe: EnvRecipe) -> Any:
    source, _, name = recipe.name.rpartition(":")
    if source:
        load_module(source, recipe.key)
    spec = _find_spec(name)
    if str(spec.entry_point).startswith("ale_py"):
        return AtariGame(spec, recipe.kwargs, limited=recipe.max_episode_steps is None)
    limit = -1 if recipe.max_episode_steps else None  # -1: without the env's own limit
    options: dict[str, Any] = {"max_episode_steps": limit, "disable_env_checker": True} | recipe.kwargs
    env = gym.make(spec, **options)
    return _ForgetLastAction(env) if name.startswith("MinAtar/") else env


def _find_spec(name: str) -> gym.envs.registration.EnvSpec:
    if name not in gym.registry:
        _register(name)
    if name in gym.registry:
        return gym.registry[name]
    if name in getattr(sys.modules.get("gym.envs"), "registry", {}).keys():  # noqa: SIM118 (not always a dict)
        raise InputError(f"env.id: {name} is registered with `gym`, not `gymnasium`. {_PORT}")
    game = f"ALE/{re.sub(r'^ALE/|(Deterministic|NoFrameskip)?(-ram.*|-v[0-9]+)?$', '', name)}-v5"
    raise InputError(
        f"env.id: Gymnasium knows no env {name}.{suggestion(game if game in gym.registry else name, gym.registry)} "
        "For an env that a module registers, write module:Id."
    )


def _register(name: str) -> None:
    """Imports the package that an id without a module belongs to."""
    if name.startswith("MinAtar/"):
        registration = import_extra("minatar.gym", "minatar", f"env.id: {name}")
        if not any(known.startswith("MinAtar/") for known in gym.registry):
            registration.register_envs()
    elif name.startswith(("MiniGrid-", "BabyAI-")):
        if not importlib.util.find_spec("minigrid"):
            raise InputError(f"env.id: {name} needs minigrid. Install it: pip install minigrid")
        importlib.import_module("minigrid")
    elif re.match(r"ALE/|\w+NoFrameskip-v", name):
        import_extra("ale_py", "atari", f"env.id: {name}")
    else:  # Atari's older ids, such as Pong-v4, look like any other
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")


class _ForgetLastAction(gym.Wrapper):
    """MinAtar repeats the last action at random, even across a reset, so a seed alone would not fix a game."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.get_wrapper_attr("game").last_action = 0
        return super().reset(seed=seed, options=options)
