"""Finds the agent that `agent.name` names, and imports no other.

A built-in agent is the class that calls itself NAME in a file `NAME.py`, anywhere in this package. Nothing else has
to list it. A name with a colon is the user's code.
"""

import functools
import importlib
from pathlib import Path

from hvd_rl.agents.agent import Agent
from hvd_rl.arguments import as_declared
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.config.agent_settings import AgentSettings
from hvd_rl.config.keys import KEYS, keys_of
from hvd_rl.errors import InputError, suggestion
from hvd_rl.user_code import describe_exception, load_callable


def make_agent(settings: AgentSettings) -> Agent:
    agent_type = agent_class(settings.name)
    if not isinstance(settings, agent_type.Settings):  # they were read without running the user's code
        settings = agent_type.Settings.model_validate(settings.model_dump())
    if not settings.is_plug_in:
        return agent_type(settings)
    try:
        return agent_type(settings, **as_declared(agent_type, settings.kwargs))
    except Exception as error:
        key = "agent.kwargs" if settings.kwargs else "agent.name"
        raise InputError(f"{key}: {settings.name} raised {describe_exception(error)}") from None


def agent_class(name: str) -> type[Agent]:
    if ":" not in name:
        return require_built_in(name)
    import_tensorflow()  # before the user's file does, because TensorFlow reads our settings only then
    loaded = load_callable(name, "agent.name")
    if not (isinstance(loaded, type) and issubclass(loaded, Agent)):
        raise InputError(f"agent.name: {name} is no subclass of hvd_rl.agents.Agent.")
    return loaded


def require_built_in(name: object, place: str = "config") -> type[Agent]:
    """Returns the built-in agent of this name, or raises InputError."""
    agent_type = _built_in(name) if isinstance(name, str) else None
    if agent_type is None:
        known = built_in_agents()
        hint = suggestion(str(name).lower(), known)
        if isinstance(name, str) and name in _modules():
            hint = f' {_modules()[name]} has no Agent with name = "{name}".'
        raise InputError(f"{place}: agent.name: {name!r} is none of {', '.join(known)}.{hint}")
    return agent_type


def require_agent_name(name: object, place: str) -> None:
    """Raises InputError unless this names a built-in agent or the user's code. It runs no such code."""
    if not (isinstance(name, str) and ":" in name):
        require_built_in(name, place)


def built_in_agents() -> dict[str, type[Agent]]:
    """Imports every built-in agent, and returns them by name."""
    return {name: agent_type for name in sorted(_modules()) if (agent_type := _built_in(name))}


def built_in_settings() -> dict[str, type[AgentSettings]]:
    return {name: agent_type.Settings for name, agent_type in built_in_agents().items()}


@functools.cache
def agent_keys() -> dict[str, type[AgentSettings]]:
    """Returns each key that only some agents have, with the settings of one of them."""
    owners: dict[str, type[AgentSettings]] = {}
    for settings in built_in_settings().values():
        for key in keys_of(settings, "agent."):
            if key not in KEYS:
                owners.setdefault(key, settings)
    return owners


def every_key() -> list[str]:
    return [*KEYS, *agent_keys()]


def _built_in(name: str) -> type[Agent] | None:
    if name not in _modules():
        return None
    for member in vars(importlib.import_module(_modules()[name])).values():
        if isinstance(member, type) and issubclass(member, Agent) and vars(member).get("name") == name:
            return member
    return None


@functools.cache
def _modules() -> dict[str, str]:
    """Returns this package's modules by the names of their files."""
    folder = Path(__file__).parent
    paths = (file.relative_to(folder).with_suffix("") for file in folder.rglob("[!_]*.py"))
    return {path.name: ".".join([__package__, *path.parts]) for path in paths}
