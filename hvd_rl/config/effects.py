"""Finds the settings that the user gave and that change nothing in this run."""

from collections.abc import Iterator
from typing import Any

from hvd_rl.config.agent_names import agent_class
from hvd_rl.config.keys import KEYS
from hvd_rl.config.settings import Config

_BY_AGENT = (
    "agent.",
    "exploration.",
    "replay.",
    "train.epochs",
    "train.updates_per_env_step",
    "train.warmup_env_steps",
    "evaluation.sample",
)
_OF_EVERY_AGENT = (
    *(
        "agent.name",
        "agent.loss",
        "agent.network",
        "agent.hidden_units",
        "agent.layer_norm",
        "agent.standardize",
    ),
    *("agent.precision", "agent.initial_weights", "replay.device"),
)
_DECAY = (
    "exploration.initial_epsilon",
    "exploration.decay_env_steps",
)  # a saved policy explores at the final rate
_ONLINE = (
    *(
        *_DECAY,
        "exploration.ladder",
        "replay.capacity",
        "train.updates_per_env_step",
        "train.warmup_env_steps",
    ),
    *("train.round_env_steps", "train.overlap_acting", "evaluation.every_env_steps"),
)
_OFFLINE = ("train.round_updates", "evaluation.every_updates", "dataset.validation_fraction")
_PLAYING = (
    "evaluation.epsilon",
    "evaluation.sample",
    "evaluation.max_episode_steps",
    "evaluation.env_kwargs",
    "evaluation.every_env_steps",
)
_PRIORITIES = ("replay.priority_exponent", "replay.initial_beta", "replay.final_beta")


def ineffective_settings(config: Config) -> Iterator[str]:
    """A preset's values and the defaults are not the user's, also where a run's config.yaml lists them."""
    agent, plain = agent_class(config.agent.name)(config.agent), Config()
    used = (*agent.used_keys(config), *_OF_EVERY_AGENT, *["agent."] * bool(config.agent.loss))
    circumstances = list(_circumstances(config))
    for key in KEYS:
        value, place = config.value(key), config.place(key)
        given = not place.startswith("preset ") and value != plain.value(key)
        reasons = [reason for keys, reason in circumstances if key.startswith(keys)]
        if key.startswith(_BY_AGENT) and not key.startswith(used):
            reasons.insert(0, f"{config.agent.name} does not use it" + _because(key, config))
        if given and reasons and value != agent.defaults.get(key, ...):
            yield f"{place} has no effect: {reasons[0]}."
    yield from (f"{config.place(key)}: {text}" for key, text in agent.cautions(config))


def _because(key: str, config: Config) -> str:
    of_head = key in ("agent.atoms", "agent.value_min", "agent.value_max", "agent.huber_delta")
    return f" with the {config.agent.head} head" * of_head


def _circumstances(config: Config) -> Iterator[tuple[Any, str]]:
    """Keys that the rest of the config leaves without effect, and why."""
    yield (_OFFLINE, "this run is online") if config.online else (_ONLINE, "this run is offline")
    if not config.dataset.paths:
        yield "dataset.", "there is no dataset.path"
    if not config.env.given:
        of_env = "env.kwargs", "env.max_episode_steps", "env.ignore_keys", "env.info_metrics"
        yield (*of_env, "actors.", "evaluation.episodes", *_PLAYING), "there is no env"
    if not config.evaluation.episodes:
        yield "evaluation.every_env_steps", "evaluation.episodes is 0"
    if config.exploration.ladder:
        yield _DECAY, "exploration.ladder replaces the decay"
    if not config.replay.prioritized:
        yield _PRIORITIES, "replay.prioritized is false"
    if config.optimizer.schedule == "constant":
        yield ("optimizer.final_learning_rate", "optimizer.decay_updates"), "optimizer.schedule is constant"
