"""Finds the settings that the user gave and that change nothing in this run."""

from collections.abc import Iterator

from hvd_rl.agents import registry
from hvd_rl.agents.agent import Agent
from hvd_rl.agents.configuring import settings_like
from hvd_rl.config.keys import KEYS, keys_of
from hvd_rl.config.settings import Config

# In these lists, a name stands for every key that begins with it.
# `exploration.final_epsilon` is not part of the decay, because a saved policy explores at that rate.
_EPSILON_DECAY = ("exploration.initial_epsilon", "exploration.decay")
_PRIORITIES = ("replay.priority_exponent", "replay.initial_beta", "replay.final_beta")
_REPLAY_CADENCE = ("replay.capacity", "train.updates_per_env_step", "train.warmup_env_steps")
_ONLINE = (
    *_EPSILON_DECAY,
    *_REPLAY_CADENCE,
    "exploration.ladder",
    "exploration.until_fraction",
    "replay.dataset_share",
    "self_play.every_env_steps",
    "self_play.snapshot_share",
    "train.round_env_steps",
    "train.overlap_acting",
    "evaluation.every_env_steps",
    "agent.normalize_rewards",
)
_OFFLINE = (
    "train.round_updates",
    "train.pick_policy",
    "evaluation.every_updates",
    "dataset.validation_fraction",
    "dataset.verdict_fraction",
    "dataset.hold_out_latest",
)
_NEED_AN_ENV = (
    "env.kwargs",
    "env.max_episode_steps",
    "env.ignore_keys",
    "env.info_metrics",
    "env.wrappers",
    "env.action_bounds",
    "env.autoreset_mode",
    "env.vectorized",
    "actors.",
    "self_play.",
    "evaluation.episodes",
    "evaluation.epsilon",
    "evaluation.sample",
    "evaluation.max_episode_steps",
    "evaluation.env_kwargs",
    "evaluation.every_env_steps",
)
_RECURRENT = ("agent.memory_units", "agent.memory_inputs", "agent.sequence_steps", "agent.burn_in_steps")
_ARGUMENTS_OF = {
    "agent.name": "agent.kwargs",
    "agent.network": "agent.network_kwargs",
    "agent.loss": "agent.loss_kwargs",
}

_Unused = tuple[tuple[str, ...], str]  # keys, and why they have no effect


def setting_warnings(config: Config) -> Iterator[str]:
    """Yields a warning for each value of the user's that has no effect, or hardly the one that was meant.

    A preset's values and the defaults are not the user's, also where a run's config.yaml lists them.
    """
    agent = registry.make_agent(config.agent)
    defaults = settings_like(config, {})
    for key, reason in _unused_own_keys(config, agent).items():
        value = config.value(key)
        if not _is_from_preset(config, key) and value not in (
            defaults.value(key),
            agent.defaults.get(key, ...),
        ):
            yield f"{config.place(key)} has no effect: {reason}."
    if not config.agent.has_user_loss:
        for key in config.provenance.ignored:
            if not _is_from_preset(config, key):
                yield f"{config.place(key)} has no effect: {config.agent.name} does not use it."
    for key, reason in agent.cautions(config):
        yield f"{config.place(key)}: {reason}"


def unused_keys(config: Config) -> set[str]:
    """Returns every key that changes nothing in this run, other agents' keys included."""
    unused = set(_unused_own_keys(config, registry.make_agent(config.agent)))
    if not config.agent.has_user_loss:
        unused |= registry.agent_keys().keys() - keys_of(type(config.agent), "agent.").keys()
    return unused


def _is_from_preset(config: Config, key: str) -> bool:
    return config.place(key).startswith("preset ")


def _unused_own_keys(config: Config, agent: Agent) -> dict[str, str]:
    """Returns the config's keys that have no effect, each with the first reason that applies."""
    reasons = [*_unused_by_agent(config, agent), *_unused_by_circumstances(config)]
    unused: dict[str, str] = {}
    for key in KEYS | keys_of(type(config.agent), "agent."):
        for keys, reason in reasons:
            if key.startswith(keys):
                unused.setdefault(key, reason)
    return unused


def _unused_by_agent(config: Config, agent: Agent) -> Iterator[_Unused]:
    reason = f"{config.agent.name} does not use it"
    if not config.agent.has_user_loss:  # which may read any key under `agent`
        for key, condition in agent.unused_keys().items():
            yield (key,), f"{reason} {condition}".rstrip()
    if agent.sampler.on_policy:
        yield (*_REPLAY_CADENCE, *_PRIORITIES, "replay.prioritized", "replay.dataset_share"), reason
    else:
        yield ("train.epochs",), reason
    if not agent.epsilon_greedy:
        yield ("exploration.",), reason
    if not agent.can_sample:
        yield ("evaluation.sample",), reason


def _unused_by_circumstances(config: Config) -> Iterator[_Unused]:
    if config.online:
        yield _OFFLINE, "this run is online"
    else:
        yield _ONLINE, "this run is offline"
    if not config.dataset.paths:
        yield ("dataset.",), "there is no dataset.path"
    if not config.env.given:
        yield _NEED_AN_ENV, "there is no env"
    if not config.evaluation.episodes:
        yield ("evaluation.every_env_steps",), "evaluation.episodes is 0"
    if not (config.env.given and config.evaluation.episodes):
        yield ("train.stop_at_return",), "nothing is evaluated in an env"
    for code_key, arguments_key in _ARGUMENTS_OF.items():
        if ":" not in (config.value(code_key) or ""):
            yield (arguments_key,), f"{code_key} names no code of your own"
    if not config.agent.initial_weights:
        yield ("agent.initial_policy",), "there is no agent.initial_weights"
    if not config.agent.recurrent:
        yield _RECURRENT, "agent.memory is none"
    if not config.self_play.snapshots:
        yield ("self_play.",), "self_play.snapshots is 0"
    if config.tracking.backend == "none":
        yield ("tracking.",), "tracking.backend is none"
    if config.exploration.ladder:
        yield _EPSILON_DECAY, "exploration.ladder replaces the decay"
    if not config.replay.prioritized:
        yield _PRIORITIES, "replay.prioritized is false"
    if not (config.optimizer.kwargs.get("weight_decay") or config.optimizer.name.lower() == "adamw"):
        yield ("optimizer.decays_biases",), "there is no weight decay"
    if config.optimizer.schedule == "constant":
        yield ("optimizer.final_learning_rate", "optimizer.decay_updates"), "optimizer.schedule is constant"
