"""Makes a typed Config from dotted keys, with the settings of the agent that they name.

Presets are shared among agents, so a key of another agent is no error. It is checked as that agent would check it,
and set aside in `config.provenance.ignored`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hvd_rl.agents import registry
from hvd_rl.agents.agent import Agent
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.config.keys import flat_settings, is_agent_key, keys_of, nest, unknown_key
from hvd_rl.config.layers import DEFAULT_AGENT, AgentRules
from hvd_rl.config.provenance import Origin, Provenance
from hvd_rl.config.settings import Config
from hvd_rl.config.validation import Problem, general_problems, refuse, validated


def agent_rules(name: str) -> AgentRules:
    agent_type = registry.agent_class(name)
    return AgentRules(agent_type.defaults, agent_type.refused_keys)


def make_config(values: Mapping[str, Any], places: Mapping[str, str], *, trusted: bool) -> Config:
    """Returns the config with these values over the agent's defaults, or raises InputError.

    `places` says where each key was set. An agent that is the user's code is imported only if it is `trusted`,
    because reading a run's stored settings must not run anything.
    """
    name = values.get("agent.name", DEFAULT_AGENT)
    registry.require_agent_name(name, places.get("agent.name", "config"))
    is_known = trusted or ":" not in name
    agent_type = registry.agent_class(name) if is_known else Agent
    values = {**agent_type.defaults, **values}

    own_keys = keys_of(agent_type.Settings, "agent.")
    foreign = {key: values.pop(key) for key in list(values) if is_agent_key(key) and key not in own_keys}
    if is_known:
        foreign = {key: _as_its_owner_reads_it(key, value, places) for key, value in foreign.items()}
    if ":" in name or values.get("agent.loss"):  # the user's code may read any agent's keys
        unset = {key: _default_of(key) for key in registry.agent_keys() if key not in own_keys}
        values |= unset | foreign
    ignored = {key: value for key, value in foreign.items() if is_known and value != _default_of(key)}

    config = _typed(values, agent_type.Settings, places).with_provenance(Provenance(dict(places), ignored))
    refuse(config, general_problems(config))
    if is_known:
        refuse(config, _refused_keys(config, agent_type))
        refuse(config, registry.make_agent(config.agent).problems(config))
    return config


def with_values(config: Config, values: Mapping[str, Any], place: str, origin: Origin | None) -> Config:
    """Returns a copy with other values, which messages ascribe to `place`. A value of `...` unsets its key."""
    merged = {**flat_settings(config), **config.provenance.ignored, **values}
    merged = {key: value for key, value in merged.items() if value is not ...}
    changed = make_config(merged, config.provenance.places | dict.fromkeys(values, place), trusted=True)
    return changed.with_provenance(replace(changed.provenance, origin=origin))


def settings_like(config: Config, values: Mapping[str, Any]) -> Config:
    """Returns a config with the same keys as `config`, which have these values or else their defaults.

    It is only for comparing, and need not be one that could run.
    """
    agent_keys = {f"agent.{name}" for name in config.agent.model_dump()}
    extras = {f"agent.{name}" for name in config.agent.model_extra or ()}
    defaults = {key: _default_of(key) for key in sorted(extras) if key in registry.agent_keys()}
    values = {key: value for key, value in values.items() if key in agent_keys or not is_agent_key(key)}
    return _typed(defaults | values, type(config.agent), {})


def _typed(values: Mapping[str, Any], settings: type[AgentSettings], places: Mapping[str, str]) -> Config:
    nested = nest(values)
    nested["agent"] = validated(settings, nested.get("agent", {}), places, ("agent",))
    return validated(Config, nested, places)


def _as_its_owner_reads_it(key: str, value: Any, places: Mapping[str, str]) -> Any:
    if key not in registry.agent_keys():
        raise unknown_key(key, places.get(key, "config"), registry.every_key())
    name = key.removeprefix("agent.")
    return getattr(validated(registry.agent_keys()[key], {name: value}, places, ("agent",)), name)


def _default_of(key: str) -> Any:
    field = registry.agent_keys()[key].model_fields[key.removeprefix("agent.")]
    return field.get_default(call_default_factory=True)


def _refused_keys(config: Config, agent_type: type[Agent]) -> Iterator[Problem]:
    for key in config.provenance.ignored:
        if key in agent_type.refused_keys:
            yield Problem(key, agent_type.refused_keys[key].format(agent=config.agent.name))
