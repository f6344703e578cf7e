"""Makes envs from their recipe: a Gymnasium id, an Atari or MinAtar game, or the user's factory, with wrappers."""

import contextlib
import importlib.util
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from hvd_rl.envs.atari import AtariGame, AtariGames, atari_games
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.space_reading import is_from_old_gym
from hvd_rl.envs.vectors import OneOfVector
from hvd_rl.envs.wrappers import lift_time_limits
from hvd_rl.errors import InputError, import_extra, missing_extra, suggestion
from hvd_rl.specs.randomness import seeds
from hvd_rl.user_code import describe_exception, load_callable, load_module

_PORT = "Port it to Gymnasium, or wrap it in shimmy's GymV21CompatibilityV0 or GymV26CompatibilityV0."


def make_env(recipe: EnvRecipe, index: int = 0, seed: int = 0) -> gym.Env:
    """`index` numbers the env within the whole job. A factory gets it if it has an `env_index` parameter."""
    return single_envs(recipe, make_envs(recipe, index, 1, seed))[0]


def single_envs(recipe: EnvRecipe, made: Any) -> list[gym.Env]:
    """Of a single env, a vector env of one, or a plain SyncVectorEnv, which is no more than a loop over its envs."""
    envs: list[Any] = made.envs if type(made) is SyncVectorEnv else [made]
    if isinstance(envs[0], VectorEnv):
        with blaming(recipe):
            envs = [AtariGame(made) if atari_games(made) else OneOfVector(made)]
    return [TimeLimit(env, recipe.max_episode_steps) if recipe.max_episode_steps else env for env in envs]


@contextlib.contextmanager
def blaming(recipe: EnvRecipe) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{recipe.key}: {recipe.name}: {error}") from None


def may_be_vector(recipe: EnvRecipe) -> bool:
    """Without making it."""
    if not recipe.factory:
        return recipe.vectorized
    return "num_envs" in inspect.signature(load_callable(recipe.name, recipe.key)).parameters


def make_envs(recipe: EnvRecipe, index: int, count: int, seed: int) -> Any:
    """A vector env of the `count` envs from `index` on, if the recipe gives one. Otherwise the first of them."""
    try:
        env = _from_factory(recipe, index, count, seed) if recipe.factory else _from_id(recipe, count)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, gym.error.DependencyNotInstalled) and "box2d" in str(error).lower():
            raise InputError(missing_extra("Box2D", "box2d", f"env.id: {recipe.name}")) from None
        reason = describe_exception(error)
        raise InputError(f"{recipe.key}: making {recipe.name} failed: {reason}") from None
    if not isinstance(env, gym.Env | VectorEnv):
        hint = f" It is from `gym`, not `gymnasium`. {_PORT}" * is_from_old_gym(env)
        raise InputError(
            f"{recipe.key}: {recipe.name} gave a {type(env).__name__}, not a gymnasium.Env or VectorEnv.{hint}"
        )
    if isinstance(env, VectorEnv) and env.num_envs != count:
        raise InputError(
            f"{recipe.key}: {recipe.name} gave a vector env of {env.num_envs} where {count} were wanted. Give the "
            "factory a parameter num_envs and pass that on; actors.envs sets it, and env.kwargs must not."
        )
    for wrapper in recipe.wrappers:
        env = _wrapped(env, wrapper["callable"], wrapper["kwargs"])
    if recipe.max_episode_steps:
        lift_time_limits(env)
    return env


def _wrapped(env: Any, reference: str, kwargs: dict[str, Any]) -> Any:
    wrap = load_callable(reference, "env.wrappers")
    kind = VectorEnv if isinstance(env, VectorEnv) else gym.Env
    if kind is VectorEnv and isinstance(wrap, type) and issubclass(wrap, gym.Wrapper):
        raise InputError(
            f"env.wrappers: {reference} is for single envs, and a vector env takes the wrappers of "
            "gymnasium.wrappers.vector."
        )
    try:
        wrapped = wrap(env, **_with_tuples(wrap, kwargs))
    except Exception as error:
        raise InputError(f"env.wrappers: {reference} raised {describe_exception(error)}") from None
    if not isinstance(wrapped, kind):
        raise InputError(
            f"env.wrappers: {reference} gave a {type(wrapped).__name__}. It has to return the wrapped env, as a "
            f"{kind.__name__}."
        )
    return wrapped


def _with_tuples(wrap: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A config has only lists, and a wrapper such as ResizeObservation insists on the tuple that it declares."""
    lists = [name for name, value in kwargs.items() if isinstance(value, list)]
    parameters = inspect.signature(wrap).parameters if lists else {}
    wanted = [
        name for name in lists if "tuple" in str(getattr(parameters.get(name), "annotation", "")).lower()
    ]
    return kwargs | {name: tuple(kwargs[name]) for name in wanted}


def _from_factory(recipe: EnvRecipe, index: int, count: int, seed: int) -> Any:
    factory = load_callable(recipe.name, recipe.key)
    parameters = inspect.signature(factory).parameters

    def call(**offered: int) -> Any:
        own = {name: value for name, value in offered.items() if name in parameters}
        return factory(**own | recipe.kwargs)

    def as_vector() -> Any:
        if "seed" in parameters:
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
        return call(env_index=index, num_envs=count, seed=int(seeds(seed, "factory", index)[0]))

    if "num_envs" not in parameters or "num_envs" in recipe.kwargs:
        return call(env_index=index)
    if parameters["num_envs"].default is inspect.Parameter.empty:
        return as_vector()
    # A factory of single envs may mean something else by num_envs, and then keeps its default.
    with contextlib.suppress(Exception):
        if isinstance(env := as_vector(), VectorEnv):
            return env
        env.close()
    if not isinstance(env := call(env_index=index), VectorEnv):
        return env
    env.close()
    return as_vector()


def _from_id(recipe: EnvRecipe, count: int) -> Any:
    source, _, name = recipe.name.rpartition(":")
    if source:
        load_module(source, recipe.key)
    spec, limit = _find_spec(name), recipe.max_episode_steps
    if str(spec.entry_point).startswith("ale_py"):
        together = recipe.vectorized or (recipe.in_lockstep and not recipe.wrappers)
        games = AtariGames(spec, count if together else 1, recipe.kwargs, limited=limit is None)
        return games if together else AtariGame(games)
    if recipe.vectorized and spec.vector_entry_point:
        own_limit: dict[str, Any] = {"max_episode_steps": limit} if limit and spec.max_episode_steps else {}
        return gym.make_vec(spec, count, "vector_entry_point", **own_limit | recipe.kwargs)
    # -1: without the env's own limit
    options: dict[str, Any] = {"max_episode_steps": limit and -1, "disable_env_checker": True} | recipe.kwargs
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
    elif name.startswith("hvd_rl/"):
        importlib.import_module("hvd_rl.envs.memory_tasks")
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
