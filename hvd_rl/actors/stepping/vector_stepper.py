"""Steps an actor's envs as one vector env, and writes the rows that single envs would have given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.stepper import FLOAT32_MAX, STEP_RESULT, Stepper, seed_global_generators
from hvd_rl.envs import vectors
from hvd_rl.envs.environments import blaming
from hvd_rl.envs.masks import legal_actions
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.wrappers import other_return, tally_rewards
from hvd_rl.errors import InputError
from hvd_rl.specs.rows import MAX_DEPTH, NO_STEP, STEP, TERMINAL

_NO_PARTIAL_RESET = (
    'it does not obey reset(options={"reset_mask": ...}), which resets some envs and leaves the others alone. '
    "That is needed where autoreset is disabled, and for env.max_episode_steps; a limit of the env's own, "
    "through env.kwargs, needs none"
)


class VectorStepper(Stepper):
    """Its envs all have the same kind of order: RESET, or STEP.

    Under next-step autoreset, an ended env that cannot be reset alone spends its next STEP on that. It then gives
    an episode's first row in place of a step.
    """

    _space_prefix = "single_"

    def __init__(
        self, recipe: EnvRecipe, ids: Sequence[int], seed: int, alive: Callable[[], None], env: VectorEnv
    ) -> None:
        self._env, self._all = env, np.arange(len(ids))
        with blaming(recipe):
            self._mode = vectors.autoreset_mode(env)
        self._trusted = vectors.obeys_reset_mask(env)
        self._answers_in_part = vectors.is_from("envpool", env)  # a reset of some envs returns only theirs
        self.runs_ahead = self._mode == vectors.NEXT_STEP and not self._trusted
        super().__init__(recipe, ids, seed, alive, [env])
        self._scores, self._learned = np.zeros((2, len(ids)))  # as reported, and of the rewards as stored
        self._lengths = np.zeros(len(ids), np.int64)
        self._resetting = self._all[:0]  # in the next step
        self._tally = tally_rewards(env)
        self._mode_is_guessed = vectors.stated_mode(env) is None

    def _find_masks(self, observation: Any, info: dict[str, Any]) -> Any:
        if "action_mask" in info:
            return lambda observation, info: info.get("action_mask")
        if isinstance(observation, Mapping) and "action_mask" in observation:
            return lambda observation, info: observation["action_mask"]
        method = vectors.mask_method(self._env)
        return method and (lambda observation, info: method())

    def obey(self, orders: np.ndarray) -> np.ndarray:
        self._count = 0
        if orders["op"][0] == channel.RESET:
            seeds = orders["seed"].tolist()
            seed_global_generators(seeds[0])
            self._resetting = self._all[:0]
            self._start(self._all, *vectors.reset_all(self._env, seeds))
        else:
            self._step(orders["action"])
        self._check_values()
        return self._rows[: self._count]

    def _step(self, actions: np.ndarray) -> None:
        count, columns, resetting = len(self._all), self._columns, self._resetting
        observation, reward, terminated, ended, info = self._stepped(actions)
        self._lengths += 1
        self._learned += reward
        self._scores += np.reshape(self._tally.last, count) if self._tally else reward
        columns["reward"][:count], columns["action"][:count] = reward, actions
        columns["kind"][:count] = np.where(terminated, TERMINAL, STEP)
        if len(resetting):
            self._require_reset(reward[resetting], ended[resetting])
            self._clear(resetting, resetting)
        by_itself = ended
        if limit := self._recipe.max_episode_steps:
            for length in self._lengths[ended & ~terminated].tolist():
                self._check_time_limit(length)
            ended = ended | (self._lengths >= limit)
        self._write(self._all, observation, info, ended)
        self._resetting = self._all[:0]
        if ended.any():
            self._end(ended, by_itself, observation, info)

    def _end(self, ended: np.ndarray, by_itself: np.ndarray, observation: Any, info: dict[str, Any]) -> None:
        """The envs that have not ended `by_itself` have reached our time limit."""
        same_step = self._mode == vectors.SAME_STEP
        if "final_obs" in info and not same_step:
            raise self._misstated()
        self._note_ends(ended.nonzero()[0], info, by_itself & same_step)
        if same_step and by_itself.any():
            self._start(by_itself.nonzero()[0], observation, info)
            self._write_finals(by_itself.nonzero()[0], info)
        elif self.runs_ahead:
            self._resetting = by_itself.nonzero()[0]
        if (left := ended & ~by_itself if same_step or self.runs_ahead else ended).any():
            self._reset_alone(left, observation)

    def _stepped(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Observations, rewards, which envs terminated, which ended, and the info."""
        result, count = self._env.step(self.task.action.own_values(actions)), len(actions)
        try:
            observation, reward, terminated, truncated, info = result
            reward, terminated = (
                np.asarray(reward, float).reshape(count),
                np.asarray(terminated, bool).reshape(count),
            )
            ended = terminated | np.asarray(truncated, bool).reshape(count)
        except (TypeError, ValueError):
            raise self._fault(0, f"step has to return {STEP_RESULT}, for {count} envs") from None
        if not (finite := np.abs(reward) <= FLOAT32_MAX).all():
            env = int(finite.argmin())
            what = f"the reward is {reward[env]}, which is not finite as a float32"
            raise self._fault(env, what, self._lengths[env] + 1)
        return observation, reward, terminated, ended, info

    def _require_reset(self, reward: np.ndarray, ended: np.ndarray) -> None:
        """A wrapper may change the reward of a reset, so that counts only against an env that states no mode."""
        if ended.any() or (self._mode_is_guessed and reward.any()):
            raise self._misstated()

    def _misstated(self) -> InputError:
        return InputError(
            f"{self._recipe.key}: {self._recipe.name}: it does not reset ended envs as it states. Name the way that "
            'it does in metadata["autoreset_mode"], as a gymnasium.vector.AutoresetMode.'
        )

    def _reset_alone(self, mask: np.ndarray, observation: Any) -> None:
        before = [] if self._trusted else [leaf[~mask] for leaf in self._leaves(observation)]
        observation, info = vectors.reset_some(self._env, mask)
        if self._answers_in_part:
            return self._start(info["env_id"], observation, info, whole=False)
        if not all(map(np.array_equal, before, (leaf[~mask] for leaf in self._leaves(observation)))):
            raise InputError(f"{self._recipe.key}: {self._recipe.name}: {_NO_PARTIAL_RESET}.")
        return self._start(mask.nonzero()[0], observation, info)

    def _start(self, envs: np.ndarray, observation: Any, info: dict[str, Any], *, whole: bool = True) -> None:
        self._clear(envs, slice(self._count, self._count + len(envs)))
        self._write(envs, observation, info, np.zeros(len(envs), bool), whole=whole)

    def _clear(self, envs: np.ndarray, rows: Any) -> None:
        self._scores[envs] = self._learned[envs] = self._lengths[envs] = 0
        self._columns["reward"][rows] = self._columns["action"][rows] = 0
        self._columns["kind"][rows] = NO_STEP

    def _leaves(self, observation: Any) -> tuple[np.ndarray, ...]:
        try:
            return self.task.observation.flatten(observation)
        except (InputError, ValueError) as error:
            raise self._fault(0, str(error).rstrip(".")) from None

    def _write(
        self,
        envs: np.ndarray,
        observation: Any,
        info: dict[str, Any],
        ended: np.ndarray,
        *,
        whole: bool = True,
    ) -> None:
        """A row for each of `envs`. What the vector env returned is for all of its envs if `whole`, or for these."""
        rows, columns = slice(self._count, self._count + len(envs)), self._columns
        given = len(self._all) if whole else len(envs)
        own = slice(None) if given == len(envs) else envs
        for (field, column), leaf in zip(self._fields, self._leaves(observation), strict=True):
            exact = leaf.shape == (given, *field.shape) and leaf.dtype == column.dtype
            column[rows] = (leaf if exact else self._convert(int(envs[0]), field, leaf, (given,)))[own]
        lengths = self._lengths[envs]
        columns["env"][rows], columns["ended"][rows], columns["score"][rows] = envs, ended, self._scores[envs]
        columns["length"][rows], columns["depth"][rows] = lengths, np.minimum(lengths, MAX_DEPTH)
        if self._read_mask:
            places = np.arange(given)[own]
            columns["mask"][rows] = self._legal(envs, self._read_mask(observation, info), places, info, ended)
        elif self._lacks_mask and info:
            self._look_for_mask("the info of a later step", info)
        self._count = rows.stop

    def _legal(
        self, envs: np.ndarray, masks: Any, places: np.ndarray, info: dict[str, Any], ended: np.ndarray
    ) -> np.ndarray:
        """All at once where they come as one sound array. Any other form or fault is read env by env."""
        action, given = self.task.action, info.get("_action_mask")
        if isinstance(masks, np.ndarray) and masks.dtype != object and masks.shape[1:] == (action.count,):
            legal = (own := masks[places]) == 1
            some = np.logical_or.reduceat(legal, np.cumsum([0, *action.counts[:-1]]), axis=1)
            if some.all() and (legal | (own == 0)).all():
                return legal
        absent = np.full(len(places), masks is None) if given is None else ~given[places]
        each = [None if lacks else masks[place] for place, lacks in zip(places, absent, strict=True)]
        return np.array(list(map(self._legal_for_one, envs, each, ended)))

    def _legal_for_one(self, env: int, mask: Any, ended: bool) -> np.ndarray:
        try:
            return legal_actions(mask, self.task.action, ended=ended)
        except ValueError as error:
            raise self._fault(env, str(error)) from None

    def _write_finals(self, envs: np.ndarray, info: dict[str, Any]) -> None:
        """Under same-step autoreset, a step's row first gets the next episode's observation, and here its own."""
        for env in envs.tolist():
            try:
                observation = vectors.final_observation(self._env.single_observation_space, info, env)
            except ValueError as error:
                raise self._fault(env, str(error), int(self._columns["length"][env])) from None
            self._write_observation(env, env, observation)
            if self._read_mask:
                mask = self._final_info(info, env).get("action_mask")
                if mask is None and isinstance(observation, Mapping):
                    mask = observation.get("action_mask")
                self._columns["mask"][env] = self._legal_for_one(env, mask, True)

    def _final_info(self, info: dict[str, Any], env: int) -> dict[str, Any]:
        return vectors.info_of(info, env, len(self._all)).get("final_info") or {}

    def _note_ends(self, envs: np.ndarray, info: dict[str, Any], finals: np.ndarray) -> None:
        if not (self._recipe.info_metrics or "episode" in info):
            return
        for env in envs.tolist():
            own = self._final_info(info, env) if finals[env] else vectors.info_of(info, env, len(self._all))
            if finals[env] and "episode" in info:  # RecordEpisodeStatistics puts it beside `final_info`
                own = {"episode": vectors.info_of(info["episode"], env, len(self._all))} | own
            try:
                self._columns["info"][env] = self.info_metrics.read(own, int(self._lengths[env]))
            except ValueError as error:
                raise self._fault(env, str(error).rstrip(".")) from None
            self.warn(*self.info_metrics.warnings(), other_return(own, self._scores[env], self._learned[env]))
