"""Plays evaluation games: with the policy in every seat, or in one of two against an opponent."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hvd_rl.actors.evaluation import PlayedEpisode
from hvd_rl.actors.games.state import GameStates
from hvd_rl.actors.policy_inputs import ActFunction, PolicyInputs, draw_count
from hvd_rl.actors.pool import ActorPool
from hvd_rl.specs.randomness import seeds, uniform

RANDOM = "random"
SNAPSHOTS = "snapshots"
_OUTCOMES = {"wins": 1, "draws": 0, "losses": -1}

Matches = dict[str, dict[str, dict[str, int]]]  # counts by opponent, seat and outcome


class Opponent(NamedTuple):
    name: str
    act: ActFunction
    epsilon: float
    inputs: PolicyInputs | None = None  # if it needs other frames or another state than the policy


class GameEvaluation:
    """A driver for `ActorPool.run` that plays the games `numbers`, and keeps their results in `episodes`.

    A game's seed and random actions follow from its number alone. Against an opponent, the policy has the first seat
    in games of even number.
    """

    def __init__(
        self,
        pool: ActorPool,
        act: ActFunction,
        numbers: Sequence[int],
        epsilon: float,
        max_steps: int,
        seed: int,
        opponent: Opponent | None = None,
    ) -> None:
        self._pool = pool
        self._act = act
        self._epsilon = epsilon
        self._max_steps = max_steps
        self._seed = seed
        self._opponent = opponent
        self._states = GameStates(pool)
        self._seats = np.arange(len(pool.task.seats))
        self._count = len(numbers)
        self._all_numbers = np.array([*numbers, 0])  # the last is for the envs that have no game left
        self._places = np.arange(len(pool.ids))  # of each env's current game, in `numbers`
        self.episodes: list[PlayedEpisode] = []

    @property
    def _numbers(self) -> np.ndarray:
        return self._all_numbers[np.minimum(self._places, self._count)]

    @property
    def _is_policy(self) -> np.ndarray:
        """Which seats the policy has, [game, seat]."""
        return (self._numbers[:, None] % 2 == self._seats) | (self._opponent is None)

    def next_commands(self, ready: np.ndarray) -> np.ndarray:
        states = self._states
        states.begin_commands()  # a game that died with its actor is played again
        is_playing = ready[:: len(self._seats)] & (self._places < self._count)
        numbers = self._numbers
        if (starting := is_playing & ~states.has_turn.any(axis=1)).any():
            states.command_reset(starting, seeds(self._seed, "evaluation", numbers))
        acting = states.has_turn & is_playing[:, None]
        keys = seeds(self._seed, "evaluation turn", numbers[:, None], self._seats, states.lengths).ravel()
        draws = uniform(
            self._seed, "evaluation action", keys[:, None], np.arange(draw_count(self._pool.task))
        )
        policy = Opponent("", self._act, self._epsilon)
        for player, seats in [
            (policy, acting & self._is_policy),
            (self._opponent, acting & ~self._is_policy),
        ]:
            if player and seats.any():
                epsilons = np.full(len(keys), player.epsilon, np.float32)
                inputs = player.inputs or self._pool.policy_inputs
                states.command_steps(seats, player.act, inputs, draws.astype(np.float32), epsilons, keys)
        return states.commands.ravel()

    def receive(self, envs: np.ndarray, rows: np.ndarray) -> None:
        states = self._states
        if self._opponent and self._opponent.inputs:
            self._opponent.inputs.observe(envs, rows)
        for game in states.receive(envs, rows).tolist():
            goes_on = bool(states.has_turn[game].any())
            if not goes_on or states.lengths[game].sum() >= self._max_steps:
                self.episodes.append(self._played(game, capped=goes_on))
                states.has_turn[game] = False
                self._places[game] += len(self._places)

    def _played(self, game: int, *, capped: bool) -> PlayedEpisode:
        is_policy = self._is_policy[game]
        score, length, info = self._states.result(game, is_policy)
        played = PlayedEpisode(int(self._numbers[game]), score, length, capped, info)
        if self._opponent is None:
            return played
        lead = score - self._states.result(game, ~is_policy).score
        seat = self._pool.task.seats[is_policy.argmax()]
        return played._replace(opponent=self._opponent.name, seat=seat, outcome=int(np.sign(lead)))

    def finish(self) -> None:
        self.episodes.sort()


def self_play_evaluations(
    evaluation: Callable[..., GameEvaluation],
    numbers: range,
    policy: ActFunction,
    snapshots: Sequence[Callable[[], Opponent]],
) -> Iterator[GameEvaluation]:
    """Yields drivers that play all games against random play, and again shared out among the snapshots.

    `evaluation` makes a driver from its `numbers` and `opponent`. Each has to be run before the next is asked for.
    """
    yield evaluation(numbers=numbers, opponent=Opponent(RANDOM, policy, epsilon=1))
    for index, load in enumerate(reversed(snapshots)):  # Each in turn has two games, one in either seat.
        if its_numbers := [number for number in numbers if number // 2 % len(snapshots) == index]:
            yield evaluation(numbers=its_numbers, opponent=load())


def count_matches(episodes: Sequence[PlayedEpisode]) -> Matches:
    counts = Counter((episode.opponent, episode.seat, episode.outcome) for episode in episodes)
    matches: Matches = {}
    for opponent, seat, _ in counts:
        if opponent:
            by_outcome = {name: counts[opponent, seat, sign] for name, sign in _OUTCOMES.items()}
            matches.setdefault(opponent, {})[seat] = by_outcome
    return matches


def match_shares(matches: Matches) -> dict[str, float]:
    """Returns metrics such as `random/player_1/wins`, each a share of that seat's games."""
    return {
        f"{opponent}/{seat}/{outcome}": count / sum(counts.values())
        for opponent, by_seat in matches.items()
        for seat, counts in by_seat.items()
        for outcome, count in counts.items()
    }


def match_lines(matches: Matches) -> list[str]:
    return [
        f"against {opponent}: "
        + "; ".join(
            f"as {seat} " + ", ".join(f"{outcome} {count:,}" for outcome, count in counts.items())
            for seat, counts in by_seat.items()
        )
        for opponent, by_seat in matches.items()
    ]
