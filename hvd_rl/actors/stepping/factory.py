"""Makes an actor's envs, and the stepper that suits them."""

from collections.abc import Callable, Sequence

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from hvd_rl.actors.stepping.game_stepper import GameStepper
from hvd_rl.actors.stepping.hindsight_stepper import HindsightStepper
from hvd_rl.actors.stepping.single_stepper import SingleStepper
from hvd_rl.actors.stepping.stepper import Stepper, seed_global_generators
from hvd_rl.actors.stepping.trial import try_out
from hvd_rl.actors.stepping.vector_stepper import VectorStepper
from hvd_rl.envs.environments import (
    argument_problems,
    as_single_envs,
    make_env,
    make_single_or_vector_env,
    may_be_vector,
    naming_the_env,
)
from hvd_rl.envs.games import Game
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError


def make_stepper(
    recipe: EnvRecipe,
    ids: Sequence[int],
    seed: int,
    heartbeat: Callable[[], None] = lambda: None,
    announce_vector: Callable[[bool], None] | None = None,
) -> Stepper:
    """Returns a stepper for the job's envs `ids`. It calls `heartbeat` between slow calls to the envs.

    A scout passes `announce_vector`, which is told as early as possible whether the recipe gives a vector env, since
    the pool's other actors wait for that. If it does not, a scout makes only the first of `ids`.
    """
    seed_global_generators(seed)
    if announce_vector and not may_be_vector(recipe):
        announce_vector(False)
        announce_vector = None
        ids = ids[:1]
    vector_size = len(ids) if recipe.in_lockstep else 1
    first_env = make_single_or_vector_env(recipe, ids[0], vector_size, seed)
    is_vector = isinstance(first_env, VectorEnv)
    game = first_env.unwrapped if isinstance(first_env.unwrapped, Game) else None
    with naming_the_env(recipe):
        _require_fitting_kind(recipe, first_env, game)
    if announce_vector:
        announce_vector(is_vector)
        if not is_vector:
            ids = ids[:1]

    # A plain SyncVectorEnv is only a loop, so its envs are stepped as single ones.
    if isinstance(first_env, VectorEnv) and recipe.in_lockstep and type(first_env) is not SyncVectorEnv:
        return _started(
            VectorStepper(recipe, ids, seed, heartbeat, first_env), recipe, seed, env_count=len(ids)
        )
    envs = as_single_envs(recipe, first_env)
    for env_id in ids[len(envs) :]:
        heartbeat()
        envs.append(make_env(recipe, env_id, seed))
    kind = GameStepper if game else HindsightStepper if recipe.hindsight_goals else SingleStepper
    stepper = kind(recipe, ids, seed, heartbeat, envs)
    if recipe.vectorized and not is_vector:
        stepper.warn(
            f"env.vectorized has no effect: {recipe.name} has no vector version, so its envs step one by one."
        )
    return _started(stepper, recipe, seed, env_count=1)


def _require_fitting_kind(recipe: EnvRecipe, env: gym.Env | VectorEnv, game: Game | None) -> None:
    agent_count = len(game.agents) if game else 1
    if recipe.self_play and agent_count != 2:
        raise InputError(
            f"self_play.snapshots is for a PettingZoo env with two agents, and this has {agent_count}. Set it to 0, "
            "or use the preset dqn or ppo."
        )
    steps_many = isinstance(env, VectorEnv) and type(env) is not SyncVectorEnv
    if recipe.hindsight_goals and (game or steps_many):
        raise InputError(
            "replay.hindsight_goals calls the compute_reward of one env with one agent. Have the factory return that."
        )


def _started(stepper: Stepper, recipe: EnvRecipe, seed: int, env_count: int) -> Stepper:
    stepper.object_to(*argument_problems(recipe))
    try_out(stepper, seed, env_count)
    stepper.has_started = True
    return stepper
