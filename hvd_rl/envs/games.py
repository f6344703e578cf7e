"""Reads a PettingZoo env as a *game*: a series of turns, each of which belongs to one *seat*, an agent's number.

A seat's step runs from one of its turns to its next, and has all rewards that it got in between. PettingZoo is
never imported here, since only those who use it have it.
"""

import abc
import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from hvd_rl.errors import InputError
from hvd_rl.specs.rows import FLOAT32_MAX

_MOST_CUT_REWARDS = 20  # of one seat, before an env that never paid it otherwise is refused
_OVERTIME = 2  # a game ends when any seat has taken this many times `env.max_episode_steps`


class Report(NamedTuple):
    """What the env tells one agent."""

    agent: Any
    observation: Any
    reward: Any  # since its last turn
    terminated: bool
    truncated: bool
    info: Any
    in_turn: bool = True  # it could act on this observation, if the game went on


class Turn(NamedTuple):
    """A seat has to act on this observation, unless it has `ended`."""

    seat: int
    observation: Any
    info: Any
    reward: float
    terminated: bool
    ended: bool
    depth: int  # the seat's actions so far; 0 at its first turn
    is_learned: bool  # whether it is a first turn, or completes a step that can be learned from
    score: float  # the seat's return so far


def is_pettingzoo(env: object) -> bool:
    return _derives_from(env, "AECEnv") or _derives_from(env, "ParallelEnv")


def _derives_from(env: object, name: str) -> bool:
    return any(
        base.__name__ == name and base.__module__.startswith("pettingzoo") for base in type(env).__mro__
    )


def as_game(env: Any, max_steps: int | None) -> "Game":
    return _TurnTaking(env, max_steps) if _derives_from(env, "AECEnv") else _Simultaneous(env, max_steps)


class Game(gym.Env, abc.ABC):
    """After `reset` and `step`, `turns` has what has come of them, in the order of the seats.

    `step` takes a dict with an action for each seat whose turn it is. Both return what a Gymnasium env would of one
    of the turns, so that Gymnasium's wrappers can time and film a game.

    A seat's steps beyond `max_steps` are not learned from or scored. But it plays on until every seat has as many,
    so that none of their steps is cut short.
    """

    def __init__(self, env: Any, max_steps: int | None) -> None:
        self.env = env
        self.agents = list(getattr(env, "possible_agents", ()))
        if not self.agents:
            raise InputError("it lists no possible_agents. Name there every agent that may ever take part.")
        self.observation_space = self._shared_space("observation_space")
        self.action_space = self._shared_space("action_space")
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        self.turns: list[Turn] = []
        self._seats = {agent: seat for seat, agent in enumerate(self.agents)}
        self._max_steps = max_steps or math.inf
        self._playing: dict[Any, Turn] = {}  # the latest turn of each agent that is in the game
        self._paid_agents: set[Any] = set()
        self._cut_rewards: Counter[Any] = Counter()

    def _shared_space(self, name: str) -> gym.Space:
        first, *others = self.agents
        try:
            spaces = {agent: getattr(self.env, name)(agent) for agent in self.agents}
        except (AttributeError, TypeError, KeyError):
            raise InputError(
                f"it needs a method {name}(agent) that answers for all possible_agents."
            ) from None
        for agent in others:
            if spaces[agent] != spaces[first]:
                raise InputError(
                    f"all agents share one policy, but the {name} of {first} is {spaces[first]}, and that of {agent} "
                    f"is {spaces[agent]}. Pad them to one space, as SuperSuit's pad_observations_v0 and "
                    "pad_action_space_v0 do."
                )
        return spaces[first]

    @abc.abstractmethod
    def _reset(self, seed: int | None) -> list[Report]: ...

    @abc.abstractmethod
    def _step(self, actions: dict[Any, Any]) -> list[Report]: ...

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._playing = {}
        self._take(self._reset(seed))
        if not self._playing:
            raise InputError("after a reset, no agent has a turn.")
        first = next(turn for turn in self.turns if not turn.ended)
        return first.observation, first.info

    def step(self, action: dict[int, Any]) -> Any:
        self._take(self._step({self.agents[seat]: each for seat, each in action.items()}))
        last = self.turns[-1]
        return last.observation, last.reward, last.terminated, last.ended and not last.terminated, last.info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _take(self, reports: list[Report]) -> None:
        turns = list(map(self._turn_of, reports))
        if self._playing and all(turn.ended for turn in turns):
            raise InputError(
                f"{next(iter(self._playing))} has left env.agents, but was neither terminated nor truncated."
            )
        depths = [turn.depth for turn in self._playing.values()]
        if depths and (min(depths) >= self._max_steps or max(depths) >= _OVERTIME * self._max_steps):
            seats = {turn.seat for turn in turns}
            turns += [
                turn._replace(is_learned=False) for turn in self._playing.values() if turn.seat not in seats
            ]
            turns = [turn._replace(ended=True) for turn in turns]
            self._playing = {}
        self.turns = sorted(turns, key=lambda turn: turn.seat)

    def _turn_of(self, report: Report) -> Turn:
        agent = report.agent
        if agent not in self._seats:
            raise InputError(f"its agent {agent} is not among its possible_agents.")
        previous = self._playing.pop(agent, None)
        depth = previous.depth + 1 if previous else 0
        reward = _as_reward(report.reward, agent)
        is_in_time = depth <= self._max_steps
        ended = bool(report.terminated or report.truncated)
        observation = report.observation
        # Values can be bootstrapped only from an observation on which the agent could have acted.
        is_cut = ended and not report.terminated and (observation is None or not report.in_turn)
        if observation is None and ended and previous:
            observation = previous.observation
        if previous and reward:
            self._note_reward(agent, is_cut=is_cut)
        turn = Turn(
            seat=self._seats[agent],
            observation=observation,
            info=report.info or {},
            reward=reward if previous else 0.0,
            terminated=bool(report.terminated),
            ended=ended,
            depth=depth,
            is_learned=is_in_time and not is_cut and bool(previous or not ended),
            score=(previous.score if previous else 0.0) + (reward if is_in_time else 0.0),
        )
        if not ended:
            self._playing[agent] = turn
        return turn

    def _note_reward(self, agent: Any, *, is_cut: bool) -> None:
        if not is_cut:
            self._paid_agents.add(agent)
        elif agent not in self._paid_agents:
            self._cut_rewards[agent] += 1
            if self._cut_rewards[agent] >= _MOST_CUT_REWARDS:
                raise InputError(
                    f"{agent} is paid only when it is truncated out of turn, and such a step has no next turn to "
                    "learn from. If the game is over there, set terminations in place of truncations."
                )


class _Simultaneous(Game):
    """A `ParallelEnv`, in which it is always the turn of every agent."""

    def _reset(self, seed: int | None) -> list[Report]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise InputError("reset has to return (observations, infos), each a dict by agent.")
        observations, infos = result
        return [
            Report(agent, observations.get(agent), 0, False, False, (infos or {}).get(agent))
            for agent in self.env.agents
        ]

    def _step(self, actions: dict[Any, Any]) -> list[Report]:
        acting = list(actions)  # the env may edit the dict
        result = self.env.step(actions)
        if not (
            isinstance(result, tuple)
            and len(result) == 5
            and all(isinstance(part, Mapping) for part in result)
        ):
            raise InputError(
                "step has to return (observations, rewards, terminations, truncations, infos), by agent."
            )
        observations, rewards, terminations, truncations, infos = result
        staying = dict.fromkeys(self.env.agents)
        reports = []
        for agent in dict.fromkeys([*acting, *staying]):
            terminated = terminations.get(agent, False)
            truncated = truncations.get(agent, False)
            has_ended = terminated or truncated
            if not has_ended and agent not in staying:
                raise InputError(f"{agent} has left env.agents, but was neither terminated nor truncated.")
            if agent in self._playing or (agent in observations and not has_ended):  # it has just joined
                reward = rewards.get(agent, 0)
                reports.append(
                    Report(agent, observations.get(agent), reward, terminated, truncated, infos.get(agent))
                )
        return reports


class _TurnTaking(Game):
    """An `AECEnv`, in which it is the turn of one agent at a time."""

    def _reset(self, seed: int | None) -> list[Report]:
        self.env.reset(seed=seed)
        self._rewards_since_turn: dict[Any, float] = {}
        return list(self._until_next_turn(next_in_turn=None))

    def _step(self, actions: dict[Any, Any]) -> list[Report]:
        env = self.env
        ((mover, action),) = actions.items()
        env.step(action)
        self._rewards_since_turn[mover] = 0.0
        for agent, reward in env.rewards.items():
            if agent in self._rewards_since_turn:
                self._rewards_since_turn[agent] += _as_reward(reward, agent)
        # An env that lets ended agents go first keeps its real choice aside.
        selected = getattr(env.unwrapped, "_skip_agent_selection", None)
        if selected is None:
            selected = env.agent_selection
        has_moved_on = selected != mover or len(env.agents) == 1
        return list(self._until_next_turn(selected if has_moved_on else None))

    def _until_next_turn(self, next_in_turn: Any) -> Iterator[Report]:
        """Yields the agents that have ended, each of which needs a step without an action, and the one to act."""
        env = self.env
        # Such an env changes only when all have acted, so that each then sees what it would in its turn.
        moves_in_cycles = bool(self.metadata.get("is_parallelizable"))
        ended_agents = set()
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if agent in ended_agents and (terminated or truncated):
                raise InputError(
                    f"step(None) has to remove {agent}, which has ended. Call self._was_dead_step."
                )
            self._require_same_reward(agent, _as_reward(reward, agent))
            in_turn = moves_in_cycles or agent == next_in_turn
            if not (terminated or truncated):
                yield Report(agent, observation, reward, terminated, truncated, info)
                return
            # The next step may reuse the arrays.
            yield Report(agent, copy.deepcopy(observation), reward, terminated, truncated, info, in_turn)
            ended_agents.add(agent)
            env.step(None)

    def _require_same_reward(self, agent: Any, stated: float) -> None:
        counted = self._rewards_since_turn.pop(agent, stated)
        if not math.isclose(stated, counted, rel_tol=1e-4, abs_tol=1e-6):
            raise InputError(
                f"last() gives {agent} a reward of {stated:g}, but since its turn env.rewards has given it "
                f"{counted:g}. In step, set self._cumulative_rewards[agent] to 0 for the agent that acts, set "
                "self.rewards for all, and then call self._accumulate_rewards()."
            )


def _as_reward(value: Any, agent: Any) -> float:
    try:
        reward = float(value) if isinstance(value, int | float) else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise InputError(f"the reward {value!r} of {agent} is not a number.") from None
    if not abs(reward) <= FLOAT32_MAX:  # also true of NaN
        raise InputError(f"the reward of {agent} is {reward}, which is not finite as a float32.")
    return reward
