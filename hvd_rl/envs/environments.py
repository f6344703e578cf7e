"""Makes envs from their recipe: by a Gymnasium id or by the user's factory, and with the config's wrappers."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from hvd_rl.arguments import as_declared, lost_texts
from hvd_rl.envs import atari
from hvd_rl.envs.games import Game, as_game, is_pettingzoo
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.registry import PORT_FROM_OLD_GYM, creator_of, make_by_id
from hvd_rl.envs.space_reading import is_from_old_gym
from hvd_rl.envs.table_columns import as_table_rows
from hvd_rl.envs.vectors import VectorAsSingleEnv, require_whole_batches, state_autoreset_mode
from hvd_rl.envs.wrappers import lift_time_limits
from hvd_rl.errors import InputError, missing_extra
from hvd_rl.specs.randomness import seeds
from hvd_rl.user_code import describe_exception, load_callable

STEPS_MANY_AT_ONCE = (
    "If it steps many envs at once, subclass gymnasium.vector.VectorEnv, take num_envs as a parameter, and set "
    'single_observation_space, single_action_space and metadata["autoreset_mode"].'
)


def make_env(recipe: EnvRecipe, index: int = 0, seed: int = 0) -> gym.Env:
    """Returns one single env, even from a recipe for vector envs. `index` is its number in the whole job."""
    env = make_single_or_vector_env(recipe, index, 1, seed)
    return as_single_envs(recipe, env)[0]


def make_single_or_vector_env(recipe: EnvRecipe, index: int, count: int, seed: int) -> gym.Env | VectorEnv:
    """Returns a vector env of the `count` envs from `index` on if the recipe gives one, and else the first of them.

    With `env.max_episode_steps`, the env's own time limits are lifted, and the caller applies ours. A PettingZoo env
    comes as a `Game`, which has that limit already.
    """
    env = _make_unwrapped(recipe, index, count, seed)
    if isinstance(env, VectorEnv):
        with naming_the_env(recipe):
            require_whole_batches(env)
            if recipe.autoreset_mode:
                state_autoreset_mode(env, recipe.autoreset_mode)
    for wrapper in recipe.wrappers:
        env = _apply_wrapper(env, wrapper["callable"], wrapper["kwargs"])
    if is_pettingzoo(env):
        with naming_the_env(recipe):
            return as_game(env, recipe.max_episode_steps)
    if recipe.max_episode_steps:
        lift_time_limits(env)
    return env


def as_single_envs(recipe: EnvRecipe, env: gym.Env | VectorEnv) -> list[gym.Env]:
    """Returns the single envs within `env`, each with the recipe's time limit.

    `env` is a single env, a vector env of one, or a plain SyncVectorEnv, which is no more than a loop over its envs.
    """
    if isinstance(env, Game):
        return [env]
    single_envs: list[gym.Env]
    if type(env) is SyncVectorEnv:
        single_envs = list(env.envs)
    elif isinstance(env, VectorEnv):
        adapter = atari.AtariGame if atari.find_games(env) else VectorAsSingleEnv
        with naming_the_env(recipe):
            single_envs = [adapter(env, recipe.mask_name)]
    else:
        single_envs = [env]
    if recipe.table_features:
        with naming_the_env(recipe):
            single_envs = [as_table_rows(single_env, recipe) for single_env in single_envs]
    if recipe.max_episode_steps:
        return [TimeLimit(single_env, recipe.max_episode_steps) for single_env in single_envs]
    return single_envs


def may_be_vector(recipe: EnvRecipe) -> bool:
    """Returns False if the recipe is sure to give single envs. It makes no env."""
    if not recipe.factory:
        return recipe.vectorized
    return "num_envs" in inspect.signature(load_callable(recipe.name, recipe.key)).parameters


def argument_problems(recipe: EnvRecipe) -> Iterator[str]:
    """Yields what is wrong with the arguments of an env that has been made, and with those of its wrappers."""
    if recipe.kwargs:
        creator = load_callable(recipe.name, recipe.key) if recipe.factory else creator_of(recipe)
        yield from lost_texts(creator, recipe.kwargs, "env.kwargs")
    for wrapper in recipe.wrappers:
        yield from lost_texts(
            load_callable(wrapper["callable"], "env.wrappers"), wrapper["kwargs"], "env.wrappers"
        )


@contextlib.contextmanager
def naming_the_env(recipe: EnvRecipe) -> Iterator[None]:
    """Puts the env's config key and name before the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{recipe.key}: {recipe.name}: {error}") from None


def _make_unwrapped(recipe: EnvRecipe, index: int, count: int, seed: int) -> Any:
    if recipe.factory:
        env = _make_by_factory(recipe, index, count, seed)
    else:
        with _reporting_failure(recipe):
            env = make_by_id(recipe, count)
    if not isinstance(env, gym.Env | VectorEnv) and not is_pettingzoo(env):
        raise InputError(
            f"{recipe.key}: {recipe.name} gave a {type(env).__name__}, not a gymnasium.Env or VectorEnv. "
            f"{_foreign_env_cure(env)}"
        )
    if isinstance(env, VectorEnv) and env.num_envs != count:
        raise InputError(
            f"{recipe.key}: {recipe.name} gave a vector env of {env.num_envs} where {count} were wanted. Give the "
            "factory a parameter num_envs and pass that on; actors.envs sets it, and env.kwargs must not."
        )
    return env


def _foreign_env_cure(env: object) -> str:
    """Returns what to do about an object that a factory gave in place of an env."""
    if hasattr(env, "step_async") and hasattr(env, "step_wait"):
        return (
            "It is a VecEnv, as in Stable-Baselines3. Return the single env inside it, from a factory without "
            "num_envs, and set actors.envs for their number. agent.standardize=true and "
            "agent.normalize_rewards=true replace VecNormalize, and env.frame_stack replaces VecFrameStack."
        )
    if is_from_old_gym(env):
        return f"It is from `gym`, not `gymnasium`. {PORT_FROM_OLD_GYM}"
    if hasattr(env, "possible_agents"):
        return "For several agents, derive its class from PettingZoo's ParallelEnv or AECEnv."
    if hasattr(env, "step"):
        return f"Derive its class from gymnasium.Env. {STEPS_MANY_AT_ONCE}"
    return "The factory has to return the env itself."


@contextlib.contextmanager
def _reporting_failure(recipe: EnvRecipe, hint: str = "") -> Iterator[None]:
    """Turns whatever the making of an env raises into an InputError that shows it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, gym.error.DependencyNotInstalled) and "box2d" in str(error).lower():
            raise InputError(missing_extra("Box2D", "box2d", f"env.id: {recipe.name}")) from None
        reason = describe_exception(error)
        raise InputError(f"{recipe.key}: making {recipe.name} failed: {reason}{hint}") from None


def _make_by_factory(recipe: EnvRecipe, index: int, count: int, seed: int) -> object:
    """Calls the user's factory once, and returns whatever it gives.

    A factory with a parameter `num_envs`, which `env.kwargs` does not set, is a vector factory: it gets `num_envs` and
    `seed`, and has to return a vector env. Any factory gets `env_index`. Each is passed only if the factory names it.
    """
    with _reporting_failure(recipe):
        factory = load_callable(recipe.name, recipe.key)
        parameters = inspect.signature(factory).parameters
    is_vector_factory = "num_envs" in parameters and "num_envs" not in recipe.kwargs

    offered = {"env_index": index}
    failure_hint = ""
    if is_vector_factory:
        offered["num_envs"] = count
        offered["seed"] = int(seeds(seed, "factory", index)[0])
        if "seed" in parameters:
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
        if parameters["num_envs"].default is not inspect.Parameter.empty:
            failure_hint = (
                f"\nIt was called with num_envs={count}. {_other_meaning_cure(parameters['num_envs'])}"
            )

    arguments = {name: value for name, value in offered.items() if name in parameters}
    with _reporting_failure(recipe, failure_hint):
        env = factory(**arguments | as_declared(factory, recipe.kwargs))
    # EnvPool's envs are both a gym.Env and a VectorEnv.
    is_single_env = is_pettingzoo(env) or (isinstance(env, gym.Env) and not isinstance(env, VectorEnv))
    if is_vector_factory and is_single_env:
        raise InputError(
            f"{recipe.key}: {recipe.name} gave a single env for num_envs={count}. A factory with a parameter "
            "num_envs has to return a gymnasium.vector.VectorEnv, even for one env. "
            f"{STEPS_MANY_AT_ONCE} "
            f"{_other_meaning_cure(parameters['num_envs'])}"
        )
    return env


def _other_meaning_cure(num_envs: inspect.Parameter) -> str:
    """Returns the advice for a factory of single envs that happens to have a parameter named `num_envs`."""
    has_plain_default = isinstance(num_envs.default, int)
    setting = f"env.kwargs.num_envs={num_envs.default}" if has_plain_default else "env.kwargs.num_envs"
    return (
        f"If it makes single envs, and num_envs means something else, set {setting} or rename the parameter."
    )


def _apply_wrapper(env: gym.Env | VectorEnv, reference: str, kwargs: dict[str, Any]) -> gym.Env | VectorEnv:
    """Returns the env inside one entry of `env.wrappers`."""
    wrapper = load_callable(reference, "env.wrappers")
    is_vector = isinstance(env, VectorEnv)
    is_for_single_envs = isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)
    if is_pettingzoo(env) and is_for_single_envs:
        raise InputError(
            f"env.wrappers: {reference} is for one agent, and a PettingZoo env takes wrappers such as SuperSuit's."
        )
    if is_vector and is_for_single_envs:
        raise InputError(
            f"env.wrappers: {reference} is for single envs, and a vector env takes the wrappers of "
            "gymnasium.wrappers.vector."
        )
    try:
        wrapped = wrapper(env, **_with_declared_tuples(wrapper, as_declared(wrapper, kwargs)))
    except Exception as error:
        raise InputError(f"env.wrappers: {reference} raised {describe_exception(error)}") from None
    if is_pettingzoo(env):
        if not is_pettingzoo(wrapped):
            raise InputError(
                f"env.wrappers: {reference} gave a {type(wrapped).__name__}. It has to return a PettingZoo env."
            )
        return wrapped
    expected_type = VectorEnv if is_vector else gym.Env
    if not isinstance(wrapped, expected_type):
        cure = f" {_foreign_env_cure(wrapped)}" if hasattr(wrapped, "step_wait") else ""
        raise InputError(
            f"env.wrappers: {reference} gave a {type(wrapped).__name__}. It has to return the wrapped env, as a "
            f"{expected_type.__name__}.{cure}"
        )
    return wrapped


def _with_declared_tuples(wrapper: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns `kwargs` with a tuple for each list whose parameter is annotated as one.

    A config has only lists, and a wrapper such as ResizeObservation insists on the tuple that it declares.
    """
    converted = dict(kwargs)
    for name, value in kwargs.items():
        if isinstance(value, list):
            parameter = inspect.signature(wrapper).parameters.get(name)
            if parameter is not None and "tuple" in str(parameter.annotation).lower():
                converted[name] = tuple(value)
    return converted
