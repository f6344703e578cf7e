"""One env behind a stepper, in this process."""

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.steppers import make_stepper
from hvd_rl.envs.recipe import EnvRecipe


def given(env):
    return env


def stepper_of(env, **settings):
    """`env` is an env or an id."""
    source = {"id": env} if isinstance(env, str) else {"factory": f"{__name__}:given", "kwargs": {"env": env}}
    return make_stepper(EnvRecipe(**source | settings), [0], 0)


def episode(stepper, action=0):
    """Its last row."""
    order = np.zeros(1, channel.order_dtype(stepper.task))
    order["op"], order["action"] = channel.RESET, action
    while not (row := stepper.obey(order)[0].copy())["ended"]:
        order["op"] = channel.STEP_ONLY
    return row


def warnings_of(env, episodes=1, **settings):
    stepper = stepper_of(env, **settings)
    for _ in range(episodes):
        episode(stepper)
    return stepper.new_warnings()
