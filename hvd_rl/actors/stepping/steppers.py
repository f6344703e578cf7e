"""Makes an actor's envs, and the stepper that suits them."""

from collections.abc import Callable, Sequence

from gymnasium.vector import SyncVectorEnv, VectorEnv

from hvd_rl.actors.stepping.single_stepper import SingleStepper
from hvd_rl.actors.stepping.stepper import Stepper, seed_global_generators
from hvd_rl.actors.stepping.vector_stepper import VectorStepper
from hvd_rl.envs.environments import make_env, make_envs, may_be_vector, single_envs
from hvd_rl.envs.recipe import EnvRecipe


def make_stepper(
    recipe: EnvRecipe,
    ids: Sequence[int],
    seed: int,
    alive: Callable[[], None] = lambda: None,
    announce: Callable[[bool], None] | None = None,
) -> Stepper:
    """`announce` is told as early as possible whether the recipe gives vector envs. If not, only one env is made."""
    seed_global_generators(seed)
    if announce and not may_be_vector(recipe):
        announce(False)
        ids, announce = ids[:1], None
    made = make_envs(recipe, ids[0], len(ids) if recipe.in_lockstep else 1, seed)
    is_vector = isinstance(made, VectorEnv)
    if announce:
        announce(is_vector)
        ids = ids if is_vector else ids[:1]
    if is_vector and recipe.in_lockstep and type(made) is not SyncVectorEnv:
        return VectorStepper(recipe, ids, seed, alive, made)
    envs = single_envs(recipe, made)
    for index in ids[len(envs) :]:
        alive()
        envs.append(make_env(recipe, index, seed))
    stepper = SingleStepper(recipe, ids, seed, alive, envs)
    if recipe.vectorized and not is_vector:
        stepper.warn(
            f"env.vectorized has no effect: {recipe.name} has no vector version, so its envs step one by one."
        )
    return stepper
