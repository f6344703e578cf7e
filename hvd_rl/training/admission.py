"""Refuses a job whose agent cannot learn from the env or the log that it is given."""

import math

import numpy as np

from hvd_rl.agents.agent import Agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.agent_settings import BINNED_HEADS
from hvd_rl.config.settings import Config
from hvd_rl.console import number_text
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.spaces.task_matching import describe_actions, presets_for
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.fixed_length import problem_in_log
from hvd_rl.specs.rows import TERMINAL
from hvd_rl.specs.spaces import TaskSpec

# The largest constant in the rewards, in spans of them: for any agent, and for one that learns around the mean value.
_MAX_CONSTANT = 5
_MAX_CONSTANT_IN_FLOAT32 = 1000
_ONE_QUANTITY = box_action([1])
_AS_QUANTITIES = "If they are quantities, such as prices, set dataset.continuous_actions=true."


def require_data_and_batch(config: Config, ranks: int) -> None:
    if not config.online and not config.dataset.paths:
        raise InputError("dataset.path: an offline run needs data. Add dataset.path=FILE_OR_FOLDER.")
    if config.train.batch_size < ranks:
        place = config.place("train.batch_size")
        raise InputError(f"{place}: {config.train.batch_size} samples cannot be shared among {ranks} ranks.")


def require_actions(config: Config, agent: Agent, task: TaskSpec, source_key: str) -> None:
    if agent.takes(task.action):
        return
    from_log = source_key == "dataset.path"
    preset = presets_for(task.action, online=config.online)
    if from_log and _may_be_quantities(config, task) and agent.takes(_ONE_QUANTITY):
        cure = f"{_AS_QUANTITIES} Otherwise use the preset {preset}."
    elif config.online and task.action.box:
        cure = f"Use the preset {preset}, or wrap the env in a few Discrete actions."
    else:
        cure = f"Use the preset {preset}."
    raise InputError(
        f"{config.place(source_key)}: the {'log' if from_log else 'env'} has "
        f"{describe_actions(task.action)}, which {config.agent.name} does not take. {cure}"
    )


def _may_be_quantities(config: Config, task: TaskSpec) -> bool:
    """Returns whether the actions are a table's whole numbers, which nothing shows to be choices."""
    action = task.action
    are_numbers = action.discrete and not action.labels and action.count > 2
    are_stated_choices = bool(config.dataset.action_count) or task.masked
    return bool(task.observation.features) and are_numbers and not are_stated_choices


def quantities_warning(config: Config, agent: Agent, task: TaskSpec) -> str | None:
    """Returns a hint for an agent that takes a table's whole numbers as choices, and could take them as a Box."""
    if not (_may_be_quantities(config, task) and agent.takes(_ONE_QUANTITY)):
        return None
    return (
        f"{config.place('dataset.path')}: the table's whole numbers are taken as {task.action.count:,} "
        f"unrelated actions. {_AS_QUANTITIES}"
    )


def single_step_warning(config: Config, agent: Agent, task: TaskSpec) -> str | None:
    """Returns a hint for a user who has asked for n-step returns that are always cut."""
    place = config.place("agent.n_step")
    is_given = place != "agent.n_step" and not place.startswith("preset ")
    if not (config.online and agent.cuts_returns and task.action.counts and is_given):
        return None
    return f"{place} has no effect: with several choices in an action, it needs agent.cut_returns=false."


def require_imitation(config: Config, agent: Agent) -> None:
    """Refuses an agent that would pick its actions by chance on a log without rewards."""
    if not (agent.imitates_without_rewards or config.agent.has_user_loss):
        raise InputError(
            f"{config.place('dataset.path')}: every reward is 0, so {config.agent.name} has nothing to tell one "
            "action from another. To copy the logged actions, set agent.name=bc."
        )


def may_need_reward_constant(config: Config, agent: Agent) -> bool:
    settings = config.agent
    learns_values = agent.has_target or agent.sampler.on_policy
    sums_rewards = learns_values and settings.gamma > 0 and not settings.reward_clip
    return settings.fit_units and settings.reward_constant is None and sums_rewards


def constant_reward_problem(config: Config, agent: Agent, log: ReplayBuffer, ranks: Ranks) -> str | None:
    """Returns why the agent would miss the rewards' differences beside a large constant. This is a collective.

    Where episodes terminate at different lengths, it is part of the task: it says what lasting longer is worth.
    """
    if may_need_reward_constant(config, agent) and (problem := problem_in_log(log, ranks)):
        return problem
    slots = log.usable_slots()
    rewards = log.arrays["reward"][slots].astype(np.float64) - log.reward_constant
    terminal = log.arrays["kind"][slots] == TERMINAL
    shards = ranks.gather([[rewards.min(), rewards.max(), float(terminal.any())]] if len(rewards) else [])
    lowest, highest, terminates = np.array([row for rows in shards for row in rows]).T
    span = highest.max() - lowest.min()
    constant = (highest.max() + lowest.min()) / 2
    centres_values = config.agent.fit_units or (
        getattr(config.agent, "scale_rewards", False)
        and getattr(config.agent, "head", "") not in BINNED_HEADS
    )
    limit = _MAX_CONSTANT_IN_FLOAT32 if centres_values else _MAX_CONSTANT
    learns_values = agent.has_target and config.agent.gamma and not config.agent.has_user_loss
    if not (learns_values and span and abs(constant) > limit * span) or terminates.any():
        return None
    rounded = round(constant, -math.floor(math.log10(span)))
    return (
        f"{config.place('dataset.path')}: every reward is within {number_text(span, 3)} of {rounded:.12g}, and no "
        f"episode terminates. That constant changes no decision, but {config.agent.name} would learn little else. "
        f"Take it out of the log, or set agent.reward_constant={rounded + log.reward_constant:.12g}."
    )
