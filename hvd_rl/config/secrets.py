"""Reads `${env:NAME}` from the environment, and keeps keys and passwords out of what is stored.

A loaded Config holds the real values. Whatever stores or shows one takes `masked(config)`. There a reference is as it
was written, and a literal secret has become a reference too, such as `${env:HVD_RL_ENV_KWARGS_API_KEY}`. So there is
one way to give a secret back to a stored run, and a sweep hands secrets to its runs in the same way.

Reading a stored run never reads the environment. Only `revealed` does, for a run that the user trusts.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hvd_rl.arguments import as_plain_json
from hvd_rl.config.keys import ARGUMENT_KEYS, PATH_KEYS, is_agent_key
from hvd_rl.config.provenance import References
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.masking import (
    MASK,
    REFERENCE,
    is_secret,
    name_words,
    names_secret,
    remember_secret,
    replace_inner_secrets,
)

LOCATION_KEYS = (*PATH_KEYS, "tracking.uri", "actors.python")
# A stored run can be read without the values of these keys. Any other key is stored with its value.
_KEPT_AS_WRITTEN = (*ARGUMENT_KEYS, *LOCATION_KEYS, "tracking.project")
VARIABLE_PREFIX = "HVD_RL_"
_MISTYPED_REFERENCE = re.compile(r"\$\{\s*env\s*:", re.IGNORECASE)
_SHORTEST_UNNAMED_SECRET = 8

Names = tuple[str, ...]  # the way to a value: its key, and the names and positions below that


def is_kept_as_written(key: str) -> bool:
    """Returns whether references under this key are stored as references."""
    is_plugins_secret = is_agent_key(key) and names_secret(key)
    return is_plugins_secret or any(f"{key}.".startswith(f"{kept}.") for kept in _KEPT_AS_WRITTEN)


def map_leaves(change: Callable[[Names, Any], Any], value: Any, names: Names) -> Any:
    """Returns `value` with `change(names, leaf)` in place of each text or number in it."""
    if isinstance(value, Mapping):
        return {name: map_leaves(change, item, (*names, str(name))) for name, item in value.items()}
    if type(value) in (list, tuple):
        if len(value) == 2 and isinstance(value[0], str) and _is_secret_header(value[0]):
            return type(value)([value[0], map_leaves(change, value[1], (*names, value[0]))])
        items = [map_leaves(change, item, (*names, str(index))) for index, item in enumerate(value)]
        return type(value)(items)
    return change(names, value)


def _is_secret_header(name: str) -> bool:
    """Returns whether this is the name of an HTTP header with a key, which may be given as a pair with its value."""
    return bool(re.fullmatch(r"\w+(-\w+)+|Authorization|Cookie", name)) and names_secret(name)


def leaves(value: Any, names: Names) -> list[tuple[Names, Any]]:
    """Returns each text or number in `value`, with the way to it."""
    found: list[tuple[Names, Any]] = []
    map_leaves(lambda *leaf: found.append(leaf), value, names)
    return found


def own_name(names: Names) -> str:
    """Returns what a value is called. An item of a list is called as its list is."""
    name = next(name for name in reversed(names) if not name.isdecimal())
    return name.rpartition(".")[2]


# Reading the environment


def expanded(text: str, names: Names, place: str) -> str:
    """Returns the text with the value of each variable that it refers to. Raises InputError if one has none."""
    key = ".".join(names)
    if _MISTYPED_REFERENCE.search(REFERENCE.sub("", text)):
        raise InputError(f"{place}: {key}: write a variable as ${{env:NAME}}, with no spaces and no default.")

    def value_of(reference: re.Match[str]) -> str:
        variable = reference[1]
        value = os.environ.get(variable)
        if not value:
            cause = (
                "is a secret, which was not stored"
                if variable.startswith(VARIABLE_PREFIX)
                else "has no value"
            )
            raise InputError(
                f"{place}: {key}: {cause}. Set the environment variable {variable}, or give the key."
            )
        is_named_secret = is_secret_reference(names, variable)
        if is_named_secret and not is_kept_as_written(names[0]):
            raise InputError(f"{place}: {key}: a run stores this key's value, so it cannot take {variable}.")
        may_be_secret = names[0].startswith(ARGUMENT_KEYS) and len(value) >= _SHORTEST_UNNAMED_SECRET
        if is_named_secret or may_be_secret:
            remember_secret(value, reference[0])
        replace_inner_secrets(value, _remembered)
        return value

    return REFERENCE.sub(value_of, text)


def is_secret_reference(names: Names, variable: str) -> bool:
    """Returns whether the variable's name, or that of the setting which refers to it, says that it is a secret."""
    is_key = variable != "PWD" and is_secret(variable, os.environ.get(variable))
    return is_key or variable.startswith(VARIABLE_PREFIX) or names_secret(secret_name(names))


def revealed(value: Any, key: str, place: object, *, trusted: bool) -> Any:
    """Returns a value of a stored run as its code needs it, with each reference read from the environment.

    `key` names the value and `place` the run. One that is not `trusted` may read no variable, since its own settings
    would decide where that goes.
    """

    def reveal(names: Names, leaf: Any) -> Any:
        reference = REFERENCE.search(leaf) if isinstance(leaf, str) else None
        if reference is None:
            return leaf
        if not trusted:
            raise InputError(
                f"{place}: {'.'.join(names)} is not stored, and would be read from the environment variable "
                f"{reference[1]}.\nIf you trust this run, set that and pass --trust-code (in Python, "
                "trust_code=True). Or give the key yourself."
            )
        return expanded(leaf, names, str(place))

    return map_leaves(reveal, value, (key,))


def remember_secrets(values: Mapping[str, Any]) -> None:
    """Keeps the literal secrets among these settings out of this process's messages."""
    for key, value in values.items():
        for names, leaf in leaves(value, (key,)):
            _replace_literals(names, leaf, _remembered)


def _remembered(_name: str, secret: str) -> str:
    remember_secret(secret)
    return MASK


# What is stored


def masked(config: Config) -> Config:
    """Returns a copy that is safe to store or show, and whose values are all JSON. It is not one to run with."""
    for key, value in stored_values(config).items():
        section, _, name = key.partition(".")
        settings = getattr(config, section).model_copy(update={name: as_plain_json(value)})
        config = config.model_copy(update={section: settings})
    return config


def stored_values(config: Config) -> dict[str, Any]:
    """Returns, by key, the settings that may hold a secret, with a reference in place of each."""
    return _without_literals(config, variables={})


def secret_variables(config: Config) -> dict[str, str]:
    """Returns the variables that give a stored copy of this config its literal secrets back."""
    variables: dict[str, str] = {}
    _without_literals(config, variables)
    return variables


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns dotted settings with `***` for each secret, however it was given, so that a new one is no change."""

    def mask(names: Names, leaf: Any) -> Any:
        if is_secret(secret_name(names), leaf):
            return MASK
        if not isinstance(leaf, str):
            return leaf
        leaf = re.sub(rf"\$\{{env:{VARIABLE_PREFIX}\w+\}}", MASK, leaf)
        return replace_inner_secrets(leaf, lambda *_: MASK)

    return {
        key: map_leaves(mask, value, (key,)) if is_kept_as_written(key) else value
        for key, value in settings.items()
    }


def as_written(names: Names, leaf: Any, references: References) -> Any:
    """Returns the text with references that this value came from, or else the value."""
    return references.get((own_name(names), leaf), leaf) if isinstance(leaf, str) else leaf


def _without_literals(config: Config, variables: dict[str, str]) -> dict[str, Any]:
    """Returns what `stored_values` does, and adds the literal secrets to `variables`."""

    def store(names: Names, leaf: Any) -> Any:
        def reference_to(inner_name: str, secret: str) -> str:
            words = [word for word in (*names, inner_name) if word and ":" not in word]
            variable = VARIABLE_PREFIX + name_words("_".join(words)).upper()
            while variable in variables:
                variable += "_"
            variables[variable] = secret
            return f"${{env:{variable}}}"

        return _replace_literals(names, as_written(names, leaf, config.provenance.references), reference_to)

    return {key: map_leaves(store, config.value(key), (key,)) for key in _keys_kept_as_written(config)}


def _keys_kept_as_written(config: Config) -> Iterator[str]:
    yield from _KEPT_AS_WRITTEN
    yield from (f"agent.{name}" for name, _ in config.agent if names_secret(name))


def _replace_literals(names: Names, leaf: Any, replacement: Callable[[str, str], str]) -> Any:
    """Returns the value with `replacement(inner_name, secret)` for each secret that is written out in it."""
    has_reference = isinstance(leaf, str) and REFERENCE.search(leaf)
    if not has_reference and is_secret(secret_name(names), leaf):
        return replacement("", str(leaf))
    if not isinstance(leaf, str):
        return leaf
    return replace_inner_secrets(
        leaf, lambda name, secret: secret if REFERENCE.search(secret) else replacement(name, secret)
    )


def secret_name(names: Names) -> str:
    """Returns the name by which to judge a value. What lies inside `credentials` or `api_keys` is judged by that."""
    parts = [part for name in names if ":" not in name for part in name.split(".")]
    return next((part for part in reversed(parts) if names_secret(part)), own_name(names))
