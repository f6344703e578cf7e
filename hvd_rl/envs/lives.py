"""Tells the end of a life from the end of a game, in envs whose `reset` may go on with the same game.

The agent learns from each life as an episode, as such an env intends, and scores are of whole games.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from hvd_rl.envs.wrappers import layers

_KEY = "lives"  # of the info, as in Atari games
SCORES_OF_LIVES = (
    "its episodes are lives of a longer game, and nothing shows in time which of them ends the game, so scores "
    'would be of single lives. Give the lives that are left in info["lives"], from both reset and step.'
)


class _InnermostWatch:
    """Notices what the env beneath all wrappers does. Like `RewardRecorder`, it stands in for that env's methods."""

    def __init__(self, env: Any) -> None:
        self.is_mid_game = False  # its last step did not end its episode
        self.was_reset = False
        self._step = env.step
        self._reset = env.reset
        env.step = self._watched_step
        env.reset = self._watched_reset

    def _watched_step(self, *arguments: Any, **options: Any) -> Any:
        result = self._step(*arguments, **options)
        self.is_mid_game = isinstance(result, tuple) and len(result) == 5 and not np.any(result[2:4])
        return result

    def _watched_reset(self, *arguments: Any, **options: Any) -> Any:
        self.was_reset = True
        return self._reset(*arguments, **options)


class Game:
    """Follows the game in one single env.

    It goes on after an episode if a wrapper ended that and then kept `reset` from the env inside, or if a life was
    lost and `reset` does not give it back.
    """

    def __init__(self, env: gym.Env) -> None:
        self.has_lives: bool | None = None  # None until a reset has shown it
        has_own_wrapper = any(
            not type(layer).__module__.startswith("gymnasium.") for layer in layers(env)[:-1]
        )
        self._innermost = _InnermostWatch(env.unwrapped) if has_own_wrapper else None
        self._lives: float | None = None
        self._most_lives = 0.0
        self._lost_a_life = False  # at the last step, and has another
        self._awaits_lives = False  # `reset` did not state them, so the next step has to
        self._ended_by_wrapper = False

    def note_step(self, info: object, *, ended: bool) -> None:
        """Raises a ValueError if this step shows that an episode which was scored as a game was only a life."""
        before = self._lives
        self._lives = lives = _lives_in(info)
        self._lost_a_life = False
        was_awaited = self._awaits_lives
        self._awaits_lives = False
        if lives is None or before is None:
            return
        if was_awaited:
            if lives < before or (lives == before and not ended):
                raise ValueError(SCORES_OF_LIVES)
            self.has_lives = False
        self._most_lives = max(self._most_lives, before)
        self._lost_a_life = 0 < lives < before

    def may_go_on(self, *, terminated: bool) -> bool:
        """Returns whether the episode that has just ended may be only a life."""
        if self._innermost and self._innermost.is_mid_game:
            return terminated or self._lost_a_life
        return self._lost_a_life and self.has_lives is not False

    def before_reset(self) -> None:
        if self._innermost:
            self._innermost.was_reset = False
            self._ended_by_wrapper = self._innermost.is_mid_game

    def note_reset(self, info: object, *, may_go_on: bool) -> bool:
        """Returns whether the env is still in the game that it was in before this reset."""
        before = self._lives
        lives = _lives_in(info)
        if self._innermost and self._ended_by_wrapper and not self._innermost.was_reset:
            went_on = may_go_on or bool(self.has_lives) or before is not None
        elif may_go_on and self._lost_a_life and lives is None and not self._ended_by_wrapper:
            self._awaits_lives = True
            self._lost_a_life = False
            return False
        else:
            is_short_of_lives = lives is not None and lives == before and 0 < lives < self._most_lives
            went_on = is_short_of_lives and (may_go_on or bool(self.has_lives))
        if may_go_on:
            self.has_lives = went_on or bool(self.has_lives)
        if not self._awaits_lives:
            self._lives = before if went_on and lives is None else lives
        self._lost_a_life = False
        return went_on


class VectorGames:
    """Follows the games in a vector env by the lives in its info, and keeps the totals of their earlier lives.

    An env may be reset only by a later call. So a game is taken to go on after a lost life, until an env once comes
    back with more lives. That costs the score of the episode before, and never reports a wrong one.
    """

    def __init__(self, env_count: int) -> None:
        self.earlier_scores = np.zeros(env_count)
        self.earlier_lengths = np.zeros(env_count, np.int64)
        self._has_lives: bool | None = None
        self._lives = np.full(env_count, np.inf)
        self._unconfirmed = np.zeros(env_count, bool)

    @staticmethod
    def applies_to(info: Mapping[str, Any]) -> bool:
        return _KEY in info or _KEY in _final_info(info)

    def note_step(self, info: Mapping[str, Any], ended: np.ndarray) -> np.ndarray:
        """Returns which of the `ended` episodes were lives of a game that goes on."""
        lives = _batch_of_lives(info, len(ended))
        final_lives = _batch_of_lives(_final_info(info), len(ended))
        lives = np.where(ended & ~np.isnan(final_lives), final_lives, lives)
        stated = ~np.isnan(lives)

        judged = self._unconfirmed & stated
        if self._has_lives is None and judged.any():
            began_anew = (lives > self._lives) | (ended & (lives == self._lives))
            self._has_lives = not began_anew[judged].any()
            if not self._has_lives:
                self.start_games(np.ones(len(ended), bool))
        goes_on = ended & (lives > 0) & (lives < self._lives) & (self._has_lives is not False)
        self._unconfirmed = (self._unconfirmed & ~stated) | goes_on
        self._lives[stated] = lives[stated]
        return goes_on

    def start_games(self, envs: np.ndarray) -> None:
        self.earlier_scores[envs] = 0
        self.earlier_lengths[envs] = 0
        self._lives[envs] = np.inf
        self._unconfirmed[envs] = False


def _lives_in(info: object) -> float | None:
    lives = info.get(_KEY) if isinstance(info, dict) else None
    return float(lives) if isinstance(lives, int | float | np.number) else None


def _final_info(info: Mapping[str, Any]) -> Mapping[str, Any]:
    final_info = info.get("final_info")
    return final_info if isinstance(final_info, Mapping) else {}


def _batch_of_lives(info: Mapping[str, Any], env_count: int) -> np.ndarray:
    """Returns each env's lives, or NaN where the info does not state them."""
    lives = np.asarray(info.get(_KEY))
    if lives.shape != (env_count,) or lives.dtype.kind not in "iuf":
        return np.full(env_count, np.nan)
    return np.where(info.get(f"_{_KEY}", True), lives, np.nan)
