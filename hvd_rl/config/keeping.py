"""A run that goes on keeps the values that its preset and the defaults had when it began."""

import json
from typing import Any, NamedTuple

from hvd_rl.config.comparing import SHAPING
from hvd_rl.config.keys import KEYS, comparable, open_key_of
from hvd_rl.config.origin import Origin, flat_settings, noted_origin, origin_of, released_origin
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.loading import config_from_data, with_values

# The folder may be someone else's, so it never chooses a program, a path or an address.
_NEVER_KEPT = (
    *("actors.python", "agent.initial_weights", "dataset.path", "dataset.cache_folder"),
    *("checkpoint.mirror", "tracking."),
)


class Stored(NamedTuple):
    """A run's config.yaml, as JSON values."""

    settings: dict[str, Any]
    note: str

    @property
    def config(self) -> Config:
        return config_from_data(self.settings, "the run's config.yaml")


def with_values_of_run(config: Config, run: Stored) -> Config:
    """An override that is dropped falls back to the preset's value of that time, so it still shows as a change."""
    stored = run.config
    noted = noted_origin(run.note, flat_settings(stored))
    config = _with_dotted_names(config, stored)
    try:
        return with_values(config, _retuned(config, stored, noted), noted)
    except InputError:  # today's overrides do not fit those values, and comparing the settings will show them
        return with_values(config, {}, noted)


def with_network_of_run(config: Config, run: Stored) -> Config:
    """For a warm start, whose weights fit only the network that they were trained in."""
    stored, origin = run.config, origin_of(config)
    retuned = _retuned(config, stored, noted_origin(run.note, flat_settings(stored)))
    kept = {key: value for key, value in retuned.items() if key in SHAPING and value == stored.value(key)}
    if config.agent.shared_torso is None and config.agent.name in ("ppo", "impala"):
        kept["agent.shared_torso"] = stored.agent.shared_torso
    try:
        return with_values(config, kept, origin and origin._replace(inherited=origin.inherited | kept))
    except InputError:
        return config


def describe_kept(given: Config, kept: Config) -> str:
    before, after = comparable(flat_settings(given)), comparable(flat_settings(kept))
    keys = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    return ", ".join(f"{key}={json.dumps(after.get(key))}" for key in keys)


def _retuned(config: Config, stored: Config, noted: Origin | None) -> dict[str, Any]:
    """The earlier values of the keys that the user has left alone and that mean something else today."""
    there, now, today = flat_settings(stored), flat_settings(config), origin_of(config)
    then = noted or (today and released_origin(today.preset, there))
    if not (today and then and today.preset == then.preset):
        return {}
    kept = {}
    for key in {**now, **there}:
        value, earlier = now.get(key, ...), then.inherited.get(key, ...)
        users = {key, open_key_of(key)} & today.given or value != today.inherited.get(key, ...)
        if not users and value not in (earlier, there.get(key, ...)) and _may_keep(key, earlier):
            kept[key] = earlier
    return kept


def _with_dotted_names(config: Config, stored: Config) -> Config:
    """Release 0.1.0 passed `env.kwargs.config.x=5` as an entry named `config.x`, and its runs keep that env."""
    there, now = (
        {f"env.kwargs.{key}": value for key, value in c.env.kwargs.items()} for c in (stored, config)
    )
    if there != now and comparable(there) == comparable(now):
        return config.model_copy(update={"env": config.env.model_copy(update={"kwargs": stored.env.kwargs})})
    return config


def _may_keep(key: str, value: Any) -> bool:
    names_code = key in KEYS and ":" in str(value)
    return not names_code and not key.startswith(_NEVER_KEPT)
