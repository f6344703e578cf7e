"""Refuses settings that are each in range but make no sense together."""

import re
from collections.abc import Iterator

from hvd_rl.config.recipes import NAMED_FOR_HEAD, RECIPES, REPLAY_PARTS
from hvd_rl.config.settings import AgentSettings, Config
from hvd_rl.errors import InputError, suggestion

NETWORKS = ("auto", "mlp", "minatar", "nature", "small_cnn", "impala")
_REFERENCE = re.compile(r".+:[^\W\d]\w*")
Problems = Iterator[tuple[str, str]]  # (key, reason)


def check_combinations(config: Config) -> None:
    for problems in (
        _code(config),
        _agent(config.agent),
        _length(config),
        _rollouts(config),
        _replay(config),
    ):
        for key, reason in problems:
            raise InputError(f"{config.place(key)}: {reason}")


def _code(config: Config) -> Problems:
    form = "module:callable or file.py:callable"
    for key, value in [("env.factory", config.env.factory), ("agent.loss", config.agent.loss)]:
        if value is not None and not _REFERENCE.fullmatch(value):
            yield key, f"{value!r} should have the form {form}."
    network = config.agent.network
    if network not in NETWORKS and not _REFERENCE.fullmatch(network):
        choices = ", ".join(NETWORKS)
        yield "agent.network", f"{network!r} is none of {choices}, {form}.{suggestion(network, NETWORKS)}"


def _agent(agent: AgentSettings) -> Problems:
    if agent.name in NAMED_FOR_HEAD and agent.head != (head := RECIPES[agent.name]["agent.head"]):
        yield "agent.head", f"{agent.name} is DQN with the {head} head. Use agent.name=dqn for another."
    if agent.head == "categorical" and agent.value_min >= agent.value_max:
        yield "agent.value_max", f"must exceed agent.value_min, which is {agent.value_min:g}."
    if agent.head == "categorical" and agent.atom_count < 2:
        yield "agent.atoms", "the categorical head needs at least 2 atoms."
    if agent.munchausen_scale and agent.double:
        yield "agent.double", "Munchausen averages over next actions, so there is no choice to decouple."
    if agent.name == "munchausen" and not agent.munchausen_scale:
        yield "agent.munchausen_scale", "0 turns Munchausen off. Use agent.name=dqn for that."
    if agent.name == "bcq" and agent.munchausen_scale:
        yield "agent.munchausen_scale", "BCQ and Munchausen each replace the choice of the next action."
    if agent.name == "bc":
        plain = RECIPES["bc"]
        for part in ("head", "dueling", "noisy", "munchausen_scale", "cql_weight"):
            if getattr(agent, part) != plain[f"agent.{part}"]:
                yield f"agent.{part}", "bc copies the logged actions and has no Q-values for this to act on."


def _length(config: Config) -> Problems:
    train = config.train
    if train.env_steps is not None and train.updates is not None:
        yield (
            "train.updates",
            "is the length of an offline run, and train.env_steps that of an online one. "
            "Set one of them to null.",
        )
    if train.env_steps is None and train.updates is None:
        yield "train.env_steps", "set the run's length: train.env_steps online, or train.updates offline."
    if config.online and not config.env.given:
        yield "env.id", "an online run needs an env. Set env.id or env.factory."
    if config.online and config.agent.name == "bc":
        yield "agent.name", "bc copies the actions in a dataset. Use it on the offline preset."


def _rollouts(config: Config) -> Problems:
    agent, train = config.agent, config.train
    if not agent.target_network and agent.name != "pqn":
        yield "agent.target_network", f"only pqn can do without one, and this agent is {agent.name}."
    if agent.max_kl and not agent.actor_critic:
        yield "agent.max_kl", f"{agent.name} has no action probabilities to measure it on."
    if agent.dueling and agent.actor_critic:
        yield "agent.dueling", f"{agent.name} has no Q-values to split."
    if not agent.replay_free:
        return
    if not config.online or config.dataset.paths:
        key = "dataset.path" if config.online else "agent.name"
        yield key, f"{agent.name} learns only from the steps that it has just taken, not from a dataset."
    for key, plain in RECIPES[agent.name].items():
        section, name = key.split(".")
        if key in REPLAY_PARTS and getattr(getattr(config, section), name) != plain:
            yield key, f"is a part of the agents that learn from replay, and {agent.name} has no replay."
    for key, count in [("actors.envs", config.actors.envs), ("train.batch_size", train.batch_size)]:
        if train.round_env_steps % count:
            yield (
                "train.round_env_steps",
                f"{agent.name} splits each round evenly, so {train.round_env_steps:,} has to be a multiple "
                f"of {key}, which is {count:,}.",
            )


def _replay(config: Config) -> Problems:
    least = config.actors.envs * ((config.env.frame_stack or 4) + config.agent.n_step + 2)
    if config.online and not config.agent.replay_free and config.replay.capacity < least:
        yield (
            "replay.capacity",
            f"{config.replay.capacity:,} is too small for {config.actors.envs} envs to hold one "
            f"transition each. Use at least {least:,}.",
        )
