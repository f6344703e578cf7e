"""PettingZoo envs whose values are known."""

import functools
import os

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

AGENTS = ["giver", "taker", "leaver"]
OUT_OF_TURN = 3
# With gamma 0.5, by role and action. The giver earns its action, and the taker twice its own and 0.5 from each of the
# giver's moves. The leaver earns 0.25 for staying, or 1 for leaving.
RELAY_Q = np.array([[1, 2], [3, 5], [0.75, 1]])


def _rewards(agent, action):
    return {"giver": {"giver": action, "taker": 0.5}, "taker": {"taker": 2 * action}}.get(
        agent, {"leaver": 1 if action else 0.25}
    )


class Spaces:
    possible_agents = AGENTS
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    @functools.cache  # noqa: B019
    def observation_space(self, agent):
        return spaces.Discrete(4)

    @functools.cache  # noqa: B019
    def action_space(self, agent):
        return spaces.Discrete(2)

    def render(self):
        return np.full((8, 8, 3), 20 * self.moves, np.uint8)


class Relay(Spaces, AECEnv):
    """Three agents take turns until the env truncates them. Each sees its role, but only in its turn."""

    def __init__(self, limit=7, forgets_to_clear=False, crash_file=None):
        self.limit, self.forgets_to_clear, self.crash_file = limit, forgets_to_clear, crash_file
        self.all_moves = 0

    def reset(self, seed=None, options=None):
        self.agents = list(AGENTS)
        self.rewards, self._cumulative_rewards = dict.fromkeys(AGENTS, 0), dict.fromkeys(AGENTS, 0)
        self.terminations, self.truncations = dict.fromkeys(AGENTS, False), dict.fromkeys(AGENTS, False)
        self.infos = {agent: {"role": role} for role, agent in enumerate(AGENTS)}
        self.agent_selection = self.in_turn = "giver"
        self._skip_agent_selection = None
        self.moves = 0

    def observe(self, agent):
        return AGENTS.index(agent) if agent == self.in_turn else OUT_OF_TURN

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.all_moves += 1
        if self.crash_file and self.all_moves == 30 and not os.path.exists(self.crash_file):  # noqa: PTH110
            os.mknod(self.crash_file)
            os._exit(1)
        if not self.forgets_to_clear:
            self._cumulative_rewards[agent] = 0
        self.rewards = dict.fromkeys(self.agents, 0) | _rewards(agent, action)
        self._accumulate_rewards()
        self.terminations[agent] = agent == "leaver" and action == 1
        self.moves += 1
        if self.moves == self.limit:
            self.truncations = dict.fromkeys(self.agents, True)
        self.agent_selection = self.in_turn = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._deads_step_first()


class ParallelRelay(Spaces, ParallelEnv):
    """The same game, with all three moving at once."""

    def __init__(self, limit=3):
        self.limit = limit

    def reset(self, seed=None, options=None):
        self.agents = list(AGENTS)
        self.moves = 0
        return {agent: AGENTS.index(agent) for agent in AGENTS}, {agent: {} for agent in AGENTS}

    def step(self, actions):
        assert list(actions) == self.agents
        rewards = dict.fromkeys(actions, 0)
        for agent, action in actions.items():
            for paid, reward in _rewards(agent, action).items():
                rewards[paid] += reward
        self.moves += 1
        terminated = {agent: agent == "leaver" and action == 1 for agent, action in actions.items()}
        truncated = dict.fromkeys(actions, self.moves == self.limit)
        self.agents = [agent for agent in actions if not (terminated[agent] or truncated[agent])]
        observations = {agent: AGENTS.index(agent) for agent in actions}
        return observations, rewards, terminated, truncated, {agent: {} for agent in actions}


class Unequal(ParallelRelay):
    def action_space(self, agent):
        return spaces.Discrete(2 + (agent == "leaver"))


class Counting(ParallelRelay):
    """Each agent sees its role and the move, and is paid for recalling what it saw first. Its role is random."""

    def observation_space(self, agent):
        return spaces.Box(-1, 100, (2,), np.float32)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.agents, self.moves = list(AGENTS), 0
        self.cues = {agent: int(self.generator.integers(2)) for agent in AGENTS}
        return {agent: np.float32([2 * self.cues[agent] - 1, 0]) for agent in AGENTS}, {}

    def step(self, actions):
        self.moves += 1
        over = self.moves == self.limit
        rewards = {agent: float(over and action == self.cues[agent]) for agent, action in actions.items()}
        self.agents = [] if over else self.agents
        observations = {agent: np.float32([0, self.moves]) for agent in actions}
        return observations, rewards, dict.fromkeys(actions, over), dict.fromkeys(actions, False), {}


class Nim(AECEnv):
    """Two players take one or two of five stones in turn, and the last stone wins. The first wins by taking two."""

    possible_agents = ["first", "second"]  # noqa: RUF012
    metadata = {}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Dict({"stones": spaces.Discrete(6), "action_mask": spaces.MultiBinary(2)})

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.stones = list(self.possible_agents), "first", 5
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return {"stones": self.stones, "action_mask": np.int8([self.stones >= 1, self.stones >= 2])}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        assert action <= self.stones
        self.stones -= action
        self.agent_selection = other = self.agents[1 - self.agents.index(agent)]
        if not self.stones:
            self.rewards = {agent: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def perfect_nim(observation):
    return int(observation["stones"]) % 3 or 1
