"""Runs the user's losses and agents, and checks that they train alike on any number of ranks."""

from hvd_rl.config.agent_settings import AgentSettings


def user_code_keys(settings: AgentSettings) -> str:
    """Returns the keys that name the user's code, with their values, to begin a message with. It may be empty."""
    references = {"agent.name": settings.name, "agent.network": settings.network, "agent.loss": settings.loss}
    return ", ".join(f"{key}: {code}" for key, code in references.items() if code and ":" in code)
