"""Builds networks for tests, and reads and sets their weights as lists of arrays."""

from hvd_rl.agents.registry import agent_class, make_agent


def agent_settings(name="dqn", **values):
    return agent_class(name).Settings(name=name, **values)


def network_of(settings, task, frames):
    return make_agent(settings).network(task, frames)


def arrays_of(network):
    return list(network.state_dict().values())


def set_arrays(network, arrays):
    network.load_state_dict(dict(zip(network.named_weights, arrays, strict=True)), "test")
