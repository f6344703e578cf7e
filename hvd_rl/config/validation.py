"""Turns dotted keys into typed settings, and refuses those that are out of range or make no sense together."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from hvd_rl.config.keys import KEYS, OPEN_KEYS, is_agent_key
from hvd_rl.config.section import Section
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError, suggestion
from hvd_rl.masking import scrubbed

NETWORKS = (
    "auto",
    "mlp",
    "minatar",
    "nature",
    "small_cnn",
    "impala",
    "btr",
    "bbf",
    "pqn_nature",
    "pqn_minatar",
    "hadamax",
)
_REFERENCE = re.compile(r".+:[^\W\d]\w*")
_REFERENCE_FORM = "module:callable or file.py:callable"
SectionT = TypeVar("SectionT", bound=Section)


class Problem(NamedTuple):
    key: str
    reason: str


def validated(
    section: type[SectionT],
    values: Mapping[str, Any],
    places: Mapping[str, str],
    prefix: tuple[str, ...] = (),
) -> SectionT:
    """Returns the section with these nested values, or raises InputError. `prefix` is its place in a config."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise InputError(_describe(error, places, prefix)) from None


def _describe(error: ValidationError, places: Mapping[str, str], prefix: tuple[str, ...]) -> str:
    first = error.errors()[0]
    path = [*prefix, *map(str, first["loc"])]
    beginnings = (".".join(path[:end]) for end in range(len(path), 0, -1))
    key = next(beginning for beginning in beginnings if beginning in KEYS or is_agent_key(beginning))
    if key in OPEN_KEYS or first["type"] == "invalid-json-value":
        key = ".".join(path[: key.count(".") + 2])  # names the entry too

    reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    value = first["input"]
    hint = ""
    if path[-1] == "[key]":
        reason = "a dict's keys should be texts, which a run can store"
        hint = " Put the key in quotes, and have your code convert it, as with int(key)."
    elif first["type"] == "invalid-json-value":
        reason = "should be made of numbers, texts, lists and dicts, which a run can store"
        hint = " Pass a file's path, or let a function of your own supply the object."
    elif first["type"] == "literal_error":
        hint = suggestion(str(value).lower(), first["ctx"]["expected"].replace(" or ", ", ").split(", "))
    elif isinstance(value, str) and "," in value and "parsing" in first["type"]:
        hint = " Write numbers without commas: 50_000, 0.99."
    place = f"{places[key]}: " if key in places else ""
    return f"{place}{key}: {reason}; got {scrubbed(str(value))[:80]!r}.{hint}"


def refuse(config: Config, problems: Iterable[Problem]) -> None:
    """Raises InputError for the first problem, if there is one."""
    for key, reason in problems:
        raise InputError(f"{config.place(key)}: {reason}")


def general_problems(config: Config) -> Iterator[Problem]:
    """Yields the combinations of settings that no agent can run."""
    yield from _code_problems(config)
    yield from _length_problems(config)
    yield from _replica_problems(config)
    if config.online and config.replay.dataset_share is not None and not config.dataset.paths:
        yield Problem("replay.dataset_share", "there is no log to draw from. Set dataset.path.")


def _code_problems(config: Config) -> Iterator[Problem]:
    for wrapper in config.env.wrappers:
        if isinstance(wrapper, dict) and len(wrapper) != 1:
            yield Problem(
                "env.wrappers",
                f"{scrubbed(str(wrapper))} should name one wrapper, with its arguments indented below it.",
            )
    for key in ("env.factory", "agent.loss", *config.wrapper_keys):
        reference = config.value(key)
        if reference is not None and not _REFERENCE.fullmatch(reference):
            yield Problem(key, f"{reference!r} should have the form {_REFERENCE_FORM}.")
    network = config.agent.network
    if network not in NETWORKS and not _REFERENCE.fullmatch(network):
        choices = ", ".join([*NETWORKS, _REFERENCE_FORM])
        yield Problem("agent.network", f"{network!r} is none of {choices}.{suggestion(network, NETWORKS)}")


def _length_problems(config: Config) -> Iterator[Problem]:
    train = config.train
    if train.env_steps is not None and train.updates is not None:
        yield Problem(
            "train.updates",
            "is the length of an offline run, and train.env_steps that of an online one. "
            "Set one of them to null.",
        )
    if train.env_steps is None and train.updates is None:
        yield Problem(
            "train.env_steps", "set the run's length: train.env_steps online, or train.updates offline."
        )
    if config.online and not config.env.given:
        yield Problem("env.id", "an online run needs an env. Set env.id or env.factory.")


def _replica_problems(config: Config) -> Iterator[Problem]:
    if config.cluster.replicas > 1 and config.optimizer.kwargs.get("ema_overwrite_frequency"):
        yield Problem(
            "optimizer.kwargs", "ema_overwrite_frequency does not work with cluster.replicas. Use ranks."
        )
