"""Refuses a job whose agent cannot learn from the env or the log that it is given."""

from hvd_rl.agents.agent import Agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import Config
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.spaces.task_matching import describe_actions, presets_for
from hvd_rl.errors import InputError
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.spaces import TaskSpec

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
    elif config.online and not task.action.discrete:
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


def has_rewards(log: ReplayBuffer, ranks: Ranks) -> bool:
    """Returns whether any reward on any rank is not 0. This is a collective."""
    return any(ranks.gather(bool(log.arrays["reward"].any())))


def require_imitation(config: Config, agent: Agent) -> None:
    """Refuses an agent that would pick its actions by chance on a log without rewards."""
    if not (agent.imitates_without_rewards or config.agent.has_user_loss):
        raise InputError(
            f"{config.place('dataset.path')}: every reward is 0, so {config.agent.name} has nothing to tell one "
            "action from another. To copy the logged actions, set agent.name=bc."
        )
