"""A few random steps before a job begins, for envs that may have a fault which only playing can show."""

import time

from hvd_rl.actors.stepping.random_player import random_player
from hvd_rl.actors.stepping.stepper import Stepper
from hvd_rl.envs.running_statistics import suspects
from hvd_rl.specs.randomness import seeds

_PLAYS = (0, 1, 2, 3, 0)  # the last repeats the first
_MOST_STEPS = 16  # of a play
_MOST_SECONDS = 0.5


def try_out(stepper: Stepper, seed: int, env_count: int) -> None:
    """Plays the first `env_count` envs if they have text that may vary, or a wrapper that may keep statistics."""
    watched = suspects(stepper.envs[0])
    if not (watched or stepper.watches_text):
        return
    for play in _PLAYS:
        play_seed = int(seeds(seed, "trial", play)[0])
        player = random_player(stepper, play_seed, env_count)
        player.reset(play_seed)
        for suspect in watched:
            suspect.begin_play()
        deadline = time.monotonic() + _MOST_SECONDS
        for _ in range(_MOST_STEPS):
            player.step()
            if time.monotonic() > deadline:
                break
    for suspect in reversed(watched):
        stepper.object_to(suspect.conclude())
