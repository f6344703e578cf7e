"""Helpers that put one env behind a stepper, in this process."""

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.factory import make_stepper
from hvd_rl.envs.recipe import EnvRecipe


def given(env):
    """A factory for an env that is already made."""
    return env


def stepper_of(env, **settings):
    """Returns a stepper for an env or an id. `settings` are fields of the recipe."""
    source = {"id": env} if isinstance(env, str) else {"factory": f"{__name__}:given", "kwargs": {"env": env}}
    return make_stepper(EnvRecipe(**source | settings), [0], 0)


def episode(stepper, action=0):
    """Plays one episode with a constant action, and returns its last row."""
    command = np.zeros(1, channel.command_dtype(stepper.task))
    command["op"] = channel.RESET
    command["action"] = action
    while True:
        row = stepper.execute(command)[0].copy()
        if row["ended"]:
            return row
        command["op"] = channel.STEP_ONLY


def warnings_of(env, episodes=1, **settings):
    """Returns the stepper's warnings after that many episodes."""
    stepper = stepper_of(env, **settings)
    for _ in range(episodes):
        episode(stepper)
    return stepper.new_warnings()


def objections_to(env, **settings):
    """Returns the texts for which a new run would be refused."""
    return [objection.text for objection in stepper_of(env, **settings).objections]


def rows_of(stepper, steps, action=0):
    """Plays all of the stepper's envs with a constant action, as in training. Returns the rows of the first."""
    commands = np.zeros(len(stepper.env_ids), channel.command_dtype(stepper.task))
    commands["op"] = channel.RESET
    commands["seed"] = np.arange(len(commands))
    commands["action"] = action
    answers = []
    for _ in range(steps + 1):
        answers.append(stepper.execute(commands).copy())
        commands["op"] = channel.STEP
    rows = np.concatenate(answers)
    return rows[rows["env"] == 0]


def vector_stepper_of(env, **settings):
    """Returns a stepper that steps all the envs of a vector env together, as in training."""
    recipe = EnvRecipe(factory=f"{__name__}:given", kwargs={"env": env}, in_lockstep=True, **settings)
    return make_stepper(recipe, range(env.num_envs), 0)
