"""Makes the env that `env.id` names, after importing the package that registers it with Gymnasium."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from hvd_rl.arguments import as_declared
from hvd_rl.envs.atari import AtariGame, AtariGames
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError, import_extra, suggestion
from hvd_rl.user_code import load_module

PORT_FROM_OLD_GYM = (
    "Port it to Gymnasium, or wrap it in shimmy's GymV21CompatibilityV0 or GymV26CompatibilityV0."
)
_NO_TIME_LIMIT = -1  # as `max_episode_steps` of `gym.make`
_AROUND_GAME_NAME = re.compile(r"^ALE/|(Deterministic|NoFrameskip)?(-ram.*|-v[0-9]+)?$")


def make_by_id(recipe: EnvRecipe, count: int) -> gym.Env | VectorEnv:
    """Returns a vector env of `count` where the id has one and the recipe allows it, and else one single env."""
    module, _, env_id = recipe.name.rpartition(":")
    if module:
        load_module(module, recipe.key)
    spec = _find_spec(env_id)
    if str(spec.entry_point).startswith("ale_py"):
        return _make_atari(recipe, spec, count)

    limit = recipe.max_episode_steps
    options: dict[str, Any] = {}
    if recipe.vectorized and spec.vector_entry_point:
        if limit and spec.max_episode_steps:  # then the vector version takes the limit itself
            options["max_episode_steps"] = limit
        kwargs = _as_declared_by(spec.vector_entry_point, recipe.kwargs)
        return gym.make_vec(spec, count, "vector_entry_point", **options | kwargs)

    options["max_episode_steps"] = _NO_TIME_LIMIT if limit else None
    options["disable_env_checker"] = True
    env = gym.make(spec, **options | _as_declared_by(spec.entry_point, recipe.kwargs))
    return _ForgetLastAction(env) if env_id.startswith("MinAtar/") else env


def _as_declared_by(entry_point: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return as_declared(_creator(entry_point), kwargs)


def _creator(entry_point: Any) -> Callable[..., Any]:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def creator_of(recipe: EnvRecipe) -> Callable[..., Any]:
    """Returns the class or function behind the recipe's id, once `make_by_id` has made it."""
    spec = _find_spec(recipe.name.rpartition(":")[2])
    return _creator(spec.entry_point or spec.vector_entry_point)


def _make_atari(recipe: EnvRecipe, spec: EnvSpec, count: int) -> AtariGames | AtariGame:
    """Returns the games as one batch if they move together. Wrappers, unless `env.vectorized`, need single games."""
    limit_frames = recipe.max_episode_steps is None
    if recipe.vectorized or (recipe.in_lockstep and not recipe.wrappers):
        return AtariGames(spec, count, recipe.kwargs, limit_frames=limit_frames)
    return AtariGame(AtariGames(spec, 1, recipe.kwargs, limit_frames=limit_frames))


def _find_spec(env_id: str) -> EnvSpec:
    if env_id not in gym.registry:
        _import_package_of(env_id)
    if env_id in gym.registry:
        return gym.registry[env_id]

    old_gym_registry = getattr(sys.modules.get("gym.envs"), "registry", {})
    if env_id in old_gym_registry.keys():  # noqa: SIM118 (it is not always a dict)
        raise InputError(f"env.id: {env_id} is registered with `gym`, not `gymnasium`. {PORT_FROM_OLD_GYM}")
    # An Atari id that no longer exists, such as PongDeterministic-v4, is pointed to the current one.
    atari_id = f"ALE/{_AROUND_GAME_NAME.sub('', env_id)}-v5"
    hint = suggestion(atari_id if atari_id in gym.registry else env_id, gym.registry)
    raise InputError(
        f"env.id: Gymnasium knows no env {env_id}.{hint} For an env that a module registers, write module:Id."
    )


def _import_package_of(env_id: str) -> None:
    """Imports the package that registers an id which names no module."""
    if env_id.startswith("MinAtar/"):
        minatar_gym = import_extra("minatar.gym", "minatar", f"env.id: {env_id}")
        if not any(known_id.startswith("MinAtar/") for known_id in gym.registry):
            minatar_gym.register_envs()
    elif env_id.startswith("hvd_rl/"):
        importlib.import_module("hvd_rl.envs.recurrent_tasks")
    elif env_id.startswith(("MiniGrid-", "BabyAI-")):
        if not importlib.util.find_spec("minigrid"):
            raise InputError(f"env.id: {env_id} needs minigrid. Install it: pip install minigrid")
        importlib.import_module("minigrid")
    elif re.match(r"ALE/|\w+NoFrameskip-v", env_id):
        import_extra("ale_py", "atari", f"env.id: {env_id}")
    else:  # Atari's older ids, such as Pong-v4, look like any other
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")


class _ForgetLastAction(gym.Wrapper):
    """Makes a seed fix a MinAtar game, whose sticky actions would otherwise carry over a reset."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self.get_wrapper_attr("game").last_action = 0
        return super().reset(seed=seed, options=options)
