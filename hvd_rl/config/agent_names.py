"""Finds the agent that `agent.name` names. Agents are loaded as plug-ins are, since they build on the settings."""

import functools
import importlib
import pkgutil
from typing import Any

from hvd_rl.config.settings import AgentSettings
from hvd_rl.errors import InputError
from hvd_rl.user_code import describe_exception, load_callable


@functools.cache
def built_in_agents() -> dict[str, Any]:
    """Each is the class in `hvd_rl/agents/NAME.py` that calls itself NAME."""
    package = importlib.import_module("hvd_rl.agents")
    return {
        member.name: member
        for file in pkgutil.walk_packages(package.__path__, "hvd_rl.agents.")
        for member in vars(importlib.import_module(file.name)).values()
        if isinstance(member, type) and vars(member).get("name") == file.name.rpartition(".")[2]
    }


def agent_class(name: str) -> Any:
    if ":" in name:  # its file may import TensorFlow, which reads our settings only then
        importlib.import_module("hvd_rl.cluster.tensorflow_import").import_tensorflow()
    found = load_callable(name, "agent.name") if ":" in name else built_in_agents()[name]
    if not hasattr(found, "problems"):
        raise InputError(f"agent.name: {name} is no subclass of hvd_rl.agents.Agent.")
    return found


def build_agent(settings: AgentSettings) -> Any:
    kind = agent_class(settings.name)
    if ":" not in settings.name:
        return kind(settings)
    try:
        return kind(settings, **settings.kwargs)
    except Exception as error:
        key = "agent.kwargs" if settings.kwargs else "agent.name"
        raise InputError(f"{key}: {settings.name} raised {describe_exception(error)}") from None
