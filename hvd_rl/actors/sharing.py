"""Finds out by trial whether a user's games or goal envs can share an actor process.

A quick env steps about three times as fast beside others as in a process of its own, which is cold whenever it wakes.
But envs that keep their state in a module, a library or the global generators would disturb each other. The trial runs
in a process that is thrown away, so it leaves no trace in training, and a crash only means that they cannot share.
"""

import contextlib
import random
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from hvd_rl.actors.stepping.factory import make_stepper
from hvd_rl.actors.stepping.random_player import random_play
from hvd_rl.actors.stepping.stepper import seed_global_generators
from hvd_rl.envs.environments import may_be_vector
from hvd_rl.envs.recipe import EnvRecipe

_STEPS = 300
_QUICK_STEP_SECONDS = 0.001
_LONGEST_PLAY_SECONDS = 3.0
_LONGEST_TRIAL_SECONDS = 15


def is_worth_a_trial(recipe: EnvRecipe) -> bool:
    """Returns whether the recipe may give goal envs or games. It loads the factory, and makes no env."""
    return not may_be_vector(recipe) and (bool(recipe.hindsight_goals) or "pettingzoo" in sys.modules)


def can_share_a_process(recipe: EnvRecipe, env_ids: Sequence[int], seed: int) -> bool:
    """Returns whether the first env is quick, and plays the same alone as in turns with the second."""
    # This ends the process if the second env waits for what the first one holds.
    signal.alarm(_LONGEST_TRIAL_SECONDS)
    with contextlib.ExitStack() as held:
        first = make_stepper(recipe, env_ids[:1], seed)
        held.callback(first.envs[0].close)
        if not (recipe.hindsight_goals or first.task.seats):
            return False
        alone, seconds_alone = _timed(random_play(first, seed, reset_seed=seed))
        if len(alone) < _STEPS or _has_drawn_from_global_generators(seed):
            return False

        second = make_stepper(recipe, env_ids[1:2], seed)
        held.callback(second.envs[0].close)
        beside_second, seconds_beside = _timed(
            random_play(first, seed, reset_seed=seed),
            between=random_play(second, seed + 1, reset_seed=seed + 1),
        )
    # The quicker of a step's two timings leaves out what other processes took.
    return beside_second == alone and fmean(map(min, seconds_alone, seconds_beside)) < _QUICK_STEP_SECONDS


def _has_drawn_from_global_generators(seed: int) -> bool:
    """Finds what the plays would miss in an env that draws only when it is reset, and has long episodes."""
    next_draws = random.random(), np.random.random()
    seed_global_generators(seed)
    return next_draws != (random.random(), np.random.random())


def _timed(play: Iterator[bytes], between: Iterator[bytes] | None = None) -> tuple[list[bytes], list[float]]:
    """Returns the outcomes of a play's steps and their seconds, which are fewer than `_STEPS` if it is slow."""
    deadline = time.monotonic() + _LONGEST_PLAY_SECONDS
    outcomes: list[bytes] = []
    seconds = []
    while len(outcomes) < _STEPS and (began := time.monotonic()) < deadline:
        outcomes.append(next(play))
        seconds.append(time.monotonic() - began)
        if between:
            next(between)
    return outcomes, seconds
