"""Steps an actor's envs as one vector env, and writes the rows that single envs would have given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.stepper import STEP_RESULT, Stepper, seed_global_generators
from hvd_rl.envs import vectors
from hvd_rl.envs.action_spaces import fingerprint
from hvd_rl.envs.atari import find_games
from hvd_rl.envs.environments import naming_the_env
from hvd_rl.envs.lives import VectorGames
from hvd_rl.envs.masks import USUAL_MASK_NAMES
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.wrappers import attach_reward_recorder
from hvd_rl.errors import InputError
from hvd_rl.specs.rows import FLOAT32_MAX, MAX_DEPTH, NO_STEP, STEP, TERMINAL

_NO_ENVS = np.zeros(0, np.int64)
_IGNORES_RESET_MASK = (
    'it does not obey reset(options={"reset_mask": ...}), which resets some envs and leaves the others alone. '
    "That is needed where autoreset is disabled, and for env.max_episode_steps; a limit of the env's own, "
    "through env.kwargs, needs none."
)
_WRONG_AUTORESET_MODE = (
    "it does not reset ended envs in the mode {mode}. Name the way that it does in "
    'metadata["autoreset_mode"] or env.autoreset_mode: SameStep, NextStep or Disabled.'
)
_CALLS_BETWEEN_SPACE_CHECKS = 32  # asking each env inside a vector env for its space is slow


class VectorStepper(Stepper):
    """A stepper whose envs all follow the same command: RESET, or STEP.

    After a step, row i is env i's. The first rows of new episodes follow. How an ended env gets to its next episode
    depends on the autoreset mode:

    - Same step: the step already shows the new episode, and the old one's last observation is in the info.
    - Disabled, or next step where the vector env is known to obey `reset_mask`: we reset that env at once.
    - Next step otherwise: the env spends its next STEP on the reset, and gives a first row in place of a step.

    An env that reaches `env.max_episode_steps` is always reset at once. One that has lost only a life is left to its
    autoreset, since in EnvPool and ale-py a call of `reset` would begin a new game.
    """

    _space_prefix = "single_"
    _lengths: np.ndarray

    def __init__(
        self,
        recipe: EnvRecipe,
        env_ids: Sequence[int],
        seed: int,
        heartbeat: Callable[[], None],
        vector_env: VectorEnv,
    ) -> None:
        with naming_the_env(recipe):
            self._mode = vectors.autoreset_mode(vector_env)
        self._obeys_reset_mask = vectors.obeys_reset_mask(vector_env)
        self._is_envpool = vectors.is_from("envpool", vector_env)
        self.runs_ahead = self._mode == vectors.NEXT_STEP and not self._obeys_reset_mask
        super().__init__(recipe, env_ids, seed, heartbeat, [vector_env])
        self._vector_env = vector_env
        self._mode_is_stated = not recipe.autoreset_mode and bool(vectors.stated_autoreset_mode(vector_env))
        self._calls = 0
        self._games = VectorGames(len(env_ids))
        self._has_seen_lives = False
        games = find_games(vector_env)
        self._may_have_lives = games is None or games.episodes_are_lives
        self._all_envs = np.arange(len(env_ids))
        self._autoresetting = _NO_ENVS  # the envs that will spend the next step on their reset
        self._lengths = np.zeros(len(env_ids), np.int64)
        self._scores = np.zeros(len(env_ids))  # as they are reported, perhaps counted beneath some wrappers
        self._reward_recorder = attach_reward_recorder(vector_env)

    def execute(self, commands: np.ndarray) -> np.ndarray:
        self._row_count = 0
        if commands["op"][0] == channel.RESET:
            seeds = commands["seed"].tolist()
            seed_global_generators(seeds[0])
            self._autoresetting = _NO_ENVS
            self._games.start_games(self._all_envs)
            observations, info = vectors.reset_all(self._vector_env, seeds)
            self._start_episodes(self._all_envs, observations, info)
        else:
            self._step(commands["action"])
        self._check_rows()
        self._check_action_spaces()
        return self._rows[: self._row_count]

    def _check_action_spaces(self) -> None:
        """Checks the vector env's own space, and those of the envs inside it: at first always, and then at times."""
        vector_env = self._vector_env
        spaces = [vector_env.single_action_space]
        self._calls += 1
        is_due = self._calls < _CALLS_BETWEEN_SPACE_CHECKS or self._calls % _CALLS_BETWEEN_SPACE_CHECKS == 0
        innermost = vector_env.unwrapped
        has_envs_inside = isinstance(innermost, SyncVectorEnv | AsyncVectorEnv)
        if is_due and has_envs_inside and innermost.single_action_space is spaces[0]:
            spaces = list(innermost.call("action_space"))  # type: ignore[attr-defined]
        if all(fingerprint(space) == self._action_fingerprint for space in spaces):
            return
        newest_rows = {int(row["env"]): row for row in self._rows[: self._row_count]}
        for env, row in newest_rows.items():
            if not row["ended"]:
                self._check_action_space(spaces[env % len(spaces)], row["mask"] if self.task.masked else None)

    def _step(self, actions: np.ndarray) -> None:
        env_count = len(self._all_envs)
        observations, rewards, terminated, ended_by_env, info = self._checked_step(actions)
        self._lengths += 1
        if self._reward_recorder:
            self._scores += np.reshape(self._reward_recorder.last_reward, env_count)
        else:
            self._scores += rewards
        self._columns["reward"][:env_count] = rewards
        self._columns["action"][:env_count] = actions
        self._columns["kind"][:env_count] = np.where(terminated, TERMINAL, STEP)

        autoreset = self._autoresetting
        if len(autoreset):
            self._check_autoreset(rewards[autoreset], ended_by_env[autoreset])
            self._mark_episode_starts(autoreset, rows=autoreset)
            self._autoresetting = _NO_ENVS

        ended = ended_by_env
        if limit := self._recipe.max_episode_steps:
            for length in self._lengths[ended_by_env & ~terminated].tolist():
                self._note_truncation(length)
            ended = ended_by_env | (self._lengths >= limit)
        if self._may_have_lives and self._games.applies_to(info):
            self._has_seen_lives = True
            lives = self._games.note_step(info, ended_by_env)
        else:
            lives = np.zeros(env_count, bool)
        self._write_rows(self._all_envs, observations, info, ended)
        if ended.any():
            self._end_lives_and_games(lives, ended & ~lives, ended_by_env, info)
            self._end_episodes(ended, ended_by_env, lives, observations, info)

    def _end_lives_and_games(
        self, lives: np.ndarray, games: np.ndarray, ended_by_env: np.ndarray, info: dict[str, Any]
    ) -> None:
        """Carries on the totals of the envs that have ended only `lives`, and completes the rows that end `games`."""
        env_count = len(self._all_envs)
        if self._has_seen_lives:
            self._columns["ended"][:env_count] = games
            self._games.earlier_scores[lives] += self._scores[lives]
            self._games.earlier_lengths[lives] += self._lengths[lives]
            self._games.start_games(games)
        final_info = info.get("final_info")
        states_totals = "episode" in info or (isinstance(final_info, Mapping) and "episode" in final_info)
        if not (self._recipe.info_metrics or (states_totals and self._states_returns)):
            self._ended_unstated[games] = self._columns["kind"][:env_count][games] == TERMINAL
            return
        for env in games.nonzero()[0].tolist():
            is_already_reset = ended_by_env[env] and self._mode == vectors.SAME_STEP
            read_info = vectors.final_info_of if is_already_reset else vectors.info_of
            last_info = read_info(info, env, env_count)
            self._finish_game(env, env, last_info)

    def _checked_step(
        self, actions: np.ndarray
    ) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Steps the vector env. Returns observations, rewards, which envs terminated, which ended, and the info."""
        env_count = len(actions)
        result = self._vector_env.step(self.task.action.env_values(actions))
        try:
            observations, rewards, terminated, truncated, info = result
            rewards = np.asarray(rewards, float).reshape(env_count)
            terminated = np.asarray(terminated, bool).reshape(env_count)
            ended = terminated | np.asarray(truncated, bool).reshape(env_count)
        except (TypeError, ValueError):
            raise self._env_error(0, f"step has to return {STEP_RESULT}, for {env_count} envs") from None
        finite = np.abs(rewards) <= FLOAT32_MAX
        if not finite.all():
            env = int(finite.argmin())
            problem = f"the reward is {rewards[env]}, which is not finite as a float32"
            raise self._env_error(env, problem, step=self._lengths[env] + 1)
        return observations, rewards, terminated, ended, info

    def _check_autoreset(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        """Raises an InputError if envs that should have spent the call on a reset seem to have stepped.

        A wrapper may change the reward of a reset, so a reward counts only against an env that states no mode.
        """
        if ended.any() or (rewards.any() and not self._mode_is_stated):
            raise self._refusal(_WRONG_AUTORESET_MODE.format(mode=self._mode))

    def _end_episodes(
        self,
        ended: np.ndarray,
        ended_by_env: np.ndarray,
        lives: np.ndarray,
        observations: Any,
        info: dict[str, Any],
    ) -> None:
        """Gets the `ended` envs to their next episodes. Those not `ended_by_env` have reached our time limit."""
        same_step = self._mode == vectors.SAME_STEP
        if "final_obs" in info and not same_step:
            raise self._refusal(_WRONG_AUTORESET_MODE.format(mode=self._mode))
        if same_step:
            already_reset = ended_by_env.nonzero()[0]
            if len(already_reset):
                self._start_episodes(already_reset, observations, info)
                self._write_final_observations(already_reset, info)
            to_reset = ended & ~ended_by_env
        elif self.runs_ahead:
            self._autoresetting = ended_by_env.nonzero()[0]
            to_reset = ended & ~ended_by_env
        elif self._mode == vectors.NEXT_STEP:
            self._autoresetting = lives.nonzero()[0]
            to_reset = ended & ~lives
        else:
            to_reset = ended
        if to_reset.any():
            self._reset_some(to_reset, observations)

    def _reset_some(self, reset_mask: np.ndarray, observations: Any) -> None:
        """Resets the flagged envs. Raises an InputError if that changes what the others observe."""
        must_verify = not self._obeys_reset_mask
        others_before = [leaf[~reset_mask] for leaf in self._leaves(observations)] if must_verify else []
        observations, info = vectors.reset_some(self._vector_env, reset_mask)
        if self._is_envpool:  # it returns only the envs that it has reset
            self._start_episodes(info["env_id"], observations, info, full_batch=False)
            return
        if must_verify:
            others_after = [leaf[~reset_mask] for leaf in self._leaves(observations)]
            if not all(map(np.array_equal, others_before, others_after)):
                raise self._refusal(_IGNORES_RESET_MASK)
        self._start_episodes(reset_mask.nonzero()[0], observations, info)

    def _start_episodes(
        self, envs: np.ndarray, observations: Any, info: dict[str, Any], *, full_batch: bool = True
    ) -> None:
        """Appends the first row of a new episode for each of `envs`."""
        self._mark_episode_starts(envs, rows=slice(self._row_count, self._row_count + len(envs)))
        self._write_rows(envs, observations, info, ended=np.zeros(len(envs), bool), full_batch=full_batch)

    def _mark_episode_starts(self, envs: np.ndarray, rows: np.ndarray | slice) -> None:
        """Zeroes the totals of `envs`, and marks `rows` as having no step."""
        self._scores[envs] = 0
        self._lengths[envs] = 0
        self._columns["reward"][rows] = 0
        self._columns["action"][rows] = 0
        self._columns["kind"][rows] = NO_STEP

    def _write_rows(
        self,
        envs: np.ndarray,
        observations: Any,
        info: dict[str, Any],
        ended: np.ndarray,
        *,
        full_batch: bool = True,
    ) -> None:
        """Appends a row for each of `envs`, whose action, reward and kind the caller has written.

        `observations` and `info` cover all envs if `full_batch`, and otherwise only these.
        """
        rows = slice(self._row_count, self._row_count + len(envs))
        columns = self._columns
        batch_size = len(self._all_envs) if full_batch else len(envs)
        in_batch = slice(None) if batch_size == len(envs) else envs
        for (field, column), leaf in zip(self._observation_columns, self._leaves(observations), strict=True):
            if leaf.shape != (batch_size, *field.shape) or leaf.dtype != column.dtype:
                leaf = self._convert(int(envs[0]), field, leaf, (batch_size,))
            column[rows] = leaf[in_batch]
        lengths = self._lengths[envs]
        columns["env"][rows] = envs
        columns["ended"][rows] = ended
        columns["score"][rows] = self._games.earlier_scores[envs] + self._scores[envs]
        columns["length"][rows] = self._games.earlier_lengths[envs] + lengths
        columns["depth"][rows] = np.minimum(lengths, MAX_DEPTH)
        batch_indices = np.arange(batch_size)[in_batch]
        if self._mask:
            masks = self._mask.read(self._vector_env, observations, info)
            columns["mask"][rows] = self._legal_actions(envs, masks, batch_indices, info, ended)
        elif self._watch_for_unread_mask and not USUAL_MASK_NAMES.isdisjoint(info):
            for index in batch_indices[~ended].tolist():
                if self._watch_for_unread_mask:
                    self._check_for_unread_mask(vectors.info_of(info, index, batch_size))
        if self._texts:
            self._check_text(observations)
        self._row_count = rows.stop

    def _leaves(self, observations: Any) -> tuple[np.ndarray, ...]:
        try:
            return self.task.observation.flatten(observations)
        except (InputError, ValueError) as error:
            raise self._env_error(0, str(error).rstrip(".")) from None

    def _legal_actions(
        self, envs: np.ndarray, masks: Any, batch_indices: np.ndarray, info: dict[str, Any], ended: np.ndarray
    ) -> np.ndarray:
        """Returns the legal actions of `envs`, which are at `batch_indices` in `masks`.

        One sound array is read at once. Any other form is read env by env, which also finds the env at fault.
        """
        assert self._mask
        action = self.task.action
        is_one_array = isinstance(masks, np.ndarray) and masks.dtype != object
        if is_one_array and masks.shape[1:] == (action.count,) and not self._mask.may_list:
            selected = masks[batch_indices]
            legal = selected == 1
            element_starts = np.cumsum([0, *action.counts[:-1]])
            has_a_choice = np.logical_or.reduceat(legal, element_starts, axis=1)
            if has_a_choice.all() and (legal | (selected == 0)).all():
                return legal
        envs_with_mask = info.get(f"_{self._mask.name}")
        per_env = []
        for env, index, env_ended in zip(envs, batch_indices, ended, strict=True):
            has_mask = masks is not None and (envs_with_mask is None or envs_with_mask[index])
            mask = None
            if has_mask:  # A method gives a tuple with a mask for each env.
                is_by_env = not action.parts or (self._mask.is_method and isinstance(masks, tuple))
                mask = masks[index] if is_by_env else _one_envs_parts(masks, index)
            per_env.append(self._legal_actions_of_env(env, mask, env_ended))
        return np.array(per_env)

    def _legal_actions_of_env(self, env: int, mask: Any, ended: bool) -> np.ndarray:
        assert self._mask
        try:
            return self._mask.legal_actions(mask, self.task.action, ended=ended)
        except ValueError as error:
            raise self._env_error(env, str(error)) from None

    def _write_final_observations(self, envs: np.ndarray, info: dict[str, Any]) -> None:
        """Corrects the step rows of `envs`, which under same-step autoreset got the next episode's observation."""
        space = self._vector_env.single_observation_space
        for env in envs.tolist():
            row = env
            try:
                observation = vectors.final_observation(
                    space, info, env, terminated=self._columns["kind"][row] == TERMINAL
                )
            except ValueError as error:
                raise self._refusal(str(error)) from None
            if observation is not None:
                self._write_observation(env, row, observation)
            if self._mask:
                mask = vectors.final_info_of(info, env, len(self._all_envs)).get(self._mask.name)
                if mask is None and isinstance(observation, Mapping):
                    mask = observation.get(self._mask.name)
                self._columns["mask"][row] = self._legal_actions_of_env(env, mask, ended=True)


def _one_envs_parts(masks: Any, index: int) -> Any:
    """Returns one env's mask of a composite action, from dicts and tuples with a batch for each part."""
    if isinstance(masks, tuple):
        return tuple(_one_envs_parts(part, index) for part in masks)
    if not isinstance(masks, Mapping):
        return None if masks is None else masks[index]
    # In an info, `_key` flags the envs that have `key`.
    flags = {f"_{key}" for key in masks} & masks.keys()
    keys = [key for key in masks if key not in flags and (f"_{key}" not in flags or masks[f"_{key}"][index])]
    return {key: _one_envs_parts(masks[key], index) for key in keys}
