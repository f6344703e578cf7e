from hvd_rl.agents.agent import make_agent


def network_of(settings, task, frames):
    return make_agent(settings).network(task, frames)
