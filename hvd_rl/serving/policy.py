"""A trained policy, loaded from its run folder. It needs neither Horovod nor the env."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.config.frames import is_frame
from hvd_rl.console import Console
from hvd_rl.datasets.guards import listing
from hvd_rl.envs.masks import is_by_part, joined_part_masks
from hvd_rl.errors import InputError
from hvd_rl.networks.distributions import random_action
from hvd_rl.networks.outputs import ActingKey
from hvd_rl.serving.saved_run import SavedRun, open_run
from hvd_rl.serving.waivers import MASK_OPTIONAL, Waivers
from hvd_rl.specs.spaces import ActionSpec, Field, TaskSpec

if TYPE_CHECKING:
    import gymnasium

    from hvd_rl.networks.network import Network
    from hvd_rl.serving.table_history import TableHistory

_MAX_BATCH_BYTES = 8 << 20


def load_policy(
    run: str | os.PathLike[str],
    *,
    best: bool = False,
    trust_code: bool = False,
    accept: str | Sequence[str] = (),
    mask_optional: bool = False,
) -> Policy:
    """Returns the run's latest policy or, with `best`, the one that scored highest in its evaluations.

    If the run's config names code of its own, that is only imported with `trust_code`. The features
    that `accept` names are served even if they are missing or unlike the log's. With `mask_optional`, a policy that
    was trained with masks takes every action as allowed where it is given none.
    """
    return Policy(open_run(Path(run), best=best, trust_code=trust_code), Waivers.of(accept, mask_optional))


class _Inputs(NamedTuple):
    """A batch that has been checked."""

    leaves: list[np.ndarray]  # one array for each field of the observation
    mask: np.ndarray  # [batch, actions] bool

    @property
    def batch_size(self) -> int:
        return len(self.mask)

    def at(self, rows: np.ndarray) -> _Inputs:
        return _Inputs([leaf[rows] for leaf in self.leaves], self.mask[rows])


class Policy:
    """Acts on NumPy arrays with a leading batch axis, unscaled, with frames stacked as `make_env` stacks them.

    One that learned from a table also takes a DataFrame, an Arrow table or a dict of arrays, with the log's columns.
    """

    def __init__(self, run: SavedRun, waivers: Waivers) -> None:
        self._run = run
        self._config = run.config
        self._network = run.network()
        self._mask_optional = waivers.mask_optional
        self._vector_checks = run.feature_checks(lambda: self._network, waivers, by_name=False)
        self._table_reader = run.table_reader(waivers, lambda: self._network)
        self._console = Console()
        self._generator = np.random.default_rng(run.config.seed)

    @property
    def has_memory(self) -> bool:
        """Whether it carries a state through an episode, and so acts by `step` and not by `act`."""
        return bool(self._network.state_size)

    @property
    def has_q_values(self) -> bool:
        return self._network.has_q_values

    def act(self, observations: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """Returns the actions, as the env takes them. `mask` [batch, actions] is true for the legal ones.

        A Dict or Tuple action comes as a dict or tuple of batches, and its mask may be nested in the same way.

        Without `deterministic`, a policy with probabilities is sampled, and a Q policy explores at the
        final epsilon of its training.
        """
        if self.has_memory:
            raise InputError(
                f"{self._run.path}: this policy has memory, so one observation is not enough. Begin an episode with "
                "state = policy.initial_state(batch), and then call actions, state = policy.step(observations, state)."
            )
        outputs = self._evaluate(self._checked_inputs(observations, mask, needs_mask=True))
        return self.task.action.env_values(outputs["greedy" if deterministic else "sampled"])

    def initial_state(self, batch: int = 1) -> np.ndarray:
        """Returns the state in which episodes begin: zeros, with a row for each.

        It has no columns unless the policy is recurrent.
        """
        if not isinstance(batch, int | np.integer) or batch < 0:
            raise InputError(f"initial_state takes the number of episodes, not {batch!r}.")
        return np.zeros((batch, self._network.state_size), np.float32)

    def step(
        self,
        observations: Any,
        state: Any,
        mask: Any = None,
        deterministic: bool = True,
        *,
        rewards: Any = None,
    ) -> tuple[Any, np.ndarray]:
        """Returns what `act` does, and the state for the next step. Set a row of that to 0 when its episode ends.

        `rewards` [batch] are those of the step before. They are ignored where an episode begins.
        """
        inputs = self._checked_inputs(observations, mask, needs_mask=True)
        outputs = self._evaluate(inputs, self._checked_state(state, rewards, inputs.batch_size))
        kind = "greedy" if deterministic else "sampled"
        return self.task.action.env_values(outputs[kind]), outputs[f"{kind}_state"]

    def q_values(
        self, observations: Any, state: Any = None, *, mask: Any = None, rewards: Any = None
    ) -> np.ndarray:
        """Returns [batch, actions], in the order of the env's actions. A recurrent policy takes what `step` does.

        Where an action has several elements, there is a column for each value of each element in turn. It holds the
        return of that choice beside the best legal choices of the other elements, so it needs the `mask` as `act` does.
        """
        if not self.has_q_values:
            instead = "step" if self.has_memory else "act"
            raise InputError(
                f"{self._run.path}: {self._config.agent.name} learns no Q-values. Use {instead} instead."
            )
        if self.has_memory and state is None:
            raise InputError(
                f"{self._run.path}: this policy has memory, so call q_values(observations, state), with the state "
                "that you give to policy.step."
            )
        inputs = self._checked_inputs(observations, mask, needs_mask=bool(self.task.action.counts))
        if state is not None:
            state = self._checked_state(state, rewards, inputs.batch_size)
        return self._evaluate(inputs, state)["q"]

    def make_env(self, **kwargs: Any) -> gymnasium.Env:
        """Returns the evaluation env, whose observations this policy takes once they have a batch axis."""
        from hvd_rl.envs.stacked_env import make_stacked_env

        recipe = self._run.recipe(kwargs, in_actors=False).giving(self.task.observation.features)
        return make_stacked_env(recipe, self.task.observation, self._network.frame_stack)

    # What `hvd-rl predict` needs

    @property
    def task(self) -> TaskSpec:
        """Internal. The policy's observations and actions."""
        return self._network.task

    @property
    def network(self) -> Network:
        """Internal."""
        return self._network

    @property
    def last_step_inputs(self) -> list[str]:
        """Internal. What it reads of the step before: "action", "reward", both or neither."""
        recurrent = self._network.recurrent
        if not recurrent:
            return []
        return [
            name for name in self._config.agent.memory_inputs if name == "action" or recurrent.needs_rewards
        ]

    def on_rows(
        self, observations: np.ndarray, mask: np.ndarray | None, history: TableHistory | None = None
    ) -> tuple[Any, np.ndarray | None]:
        """Internal. Returns the action and Q-values for each row that a `TableReader` has read.

        A recurrent policy needs the `history`, and answers for a row after the earlier rows of its episode.
        """
        inputs = _Inputs(
            self._checked_leaves(observations), _checked_mask(mask, len(observations), self.task.action)
        )
        if history is None:
            outputs = self._evaluate(inputs)
            return self.task.action.env_values(outputs["greedy"]), outputs.get("q")
        state = self.initial_state(len(history.turns[0]))
        actions = []
        q_values = []
        for rows in history.turns:
            outputs = self._evaluate(inputs.at(rows), state[: len(rows)])
            actions.append(outputs["greedy"])
            if self.has_q_values:
                q_values.append(outputs["q"])
            state = outputs["greedy_state"]
            if self._network.recurrent:
                # The state ends with the last step. It gets what was really done, as far as the table says.
                logged_step = history.steps[rows]
                np.copyto(state[:, -logged_step.shape[1] :], logged_step, where=~np.isnan(logged_step))
        table_order = np.argsort(np.concatenate(history.turns))
        env_actions = self.task.action.env_values(np.concatenate(actions)[table_order])
        return env_actions, np.concatenate(q_values)[table_order] if q_values else None

    # Checking what the caller gave

    def _checked_inputs(self, observations: Any, mask: Any, *, needs_mask: bool) -> _Inputs:
        """Returns the batch as the network takes it. A mask is looked for only if it `needs_mask`."""
        if self.task.observation.features and self._has_names(observations):
            reads_mask = needs_mask and mask is None
            vectors, table_mask = self._table_reader.of_frame(
                observations, self._console.warn, masks=reads_mask
            )
            leaves = self._checked_leaves(vectors)
            if reads_mask:
                mask = table_mask
        else:
            leaves = self._checked_leaves(observations)
            if self._vector_checks.features:
                self._require_like_the_log(leaves[0])
            if needs_mask and mask is None and self.task.masked:
                mask = self._mask_in_observation(observations, leaves)
        return _Inputs(leaves, _checked_mask(mask, len(leaves[0]), self.task.action))

    def _has_names(self, observations: Any) -> bool:
        """Returns whether these are named columns. A DataFrame that pandas has numbered is only an array."""
        if not is_frame(observations):
            return False
        labels = getattr(observations, "columns", None) if hasattr(observations, "iloc") else None
        if labels is None or list(labels) != list(range(len(labels))):
            return True
        return any(feature.name.isdigit() for feature in self.task.observation.features)

    def _checked_leaves(self, observations: Any) -> list[np.ndarray]:
        spec = self.task.observation
        leaves = [
            self._checked_leaf(field, leaf)
            for field, leaf in zip(spec.fields, spec.flatten(observations), strict=True)
        ]
        batch_sizes = [len(leaf) for leaf in leaves]
        if len(set(batch_sizes)) > 1:
            raise InputError(f"The observation's arrays differ in batch size: {batch_sizes}.")
        return leaves

    def _checked_leaf(self, field: Field, leaf: np.ndarray) -> np.ndarray:
        """Returns one of the observation's arrays in its field's dtype, or raises if that would change a value."""
        shape = field.stacked_shape(self._network.frame_stack)
        if self.task.observation.features and not shape and leaf.shape[1:] == (1,):
            leaf = leaf[:, 0]  # a table's only feature, which an env has as a single number
        if leaf.ndim == 0 or leaf.shape[1:] != shape or leaf.dtype.kind not in "biuf":
            wanted = ", ".join(["batch", *map(str, shape)])
            raise InputError(
                f"{field.name} is {leaf.dtype}{list(leaf.shape)}, and the policy takes [{wanted}]."
            )
        with np.errstate(all="ignore"):
            cast = leaf.astype(field.dtype, copy=False)
        if cast.dtype.kind != "f":
            is_valid = np.array_equal(cast, leaf)
        elif self.task.observation.features:  # in a table, NaN is a missing value
            is_valid = not np.isinf(cast).any()
        else:
            is_valid = bool(np.isfinite(cast).all())
        if not is_valid:
            raise InputError(f"{field.name} holds values that are no finite {field.dtype}. Pass it unscaled.")
        if field.counts:  # An earlier frame may be the zeros before an episode's start.
            values = field.newest_frame(cast, self._network.frame_stack).reshape(len(cast), len(field.counts))
            lowest = np.array(field.starts or [0] * len(field.counts))
            highest = lowest + field.counts - 1
            is_unknown = (values < lowest) | (values > highest)
            if is_unknown.any():
                row, element = np.argwhere(is_unknown)[0]
                raise InputError(
                    f"{field.name} holds {values[row, element]} in row {row}, and the policy knows only "
                    f"{lowest[element]} to {highest[element]} there. Pass the env's own values."
                )
        return cast

    def _mask_in_observation(self, observations: Any, leaves: list[np.ndarray]) -> Any:
        """Returns a Dict observation's `action_mask`. Without one it raises, or returns None if masks are optional."""
        for field, leaf in zip(self.task.observation.fields, leaves, strict=True):
            if field.path == ("action_mask",):  # Where the network sees it, it is stacked.
                newest = field.newest_frame(leaf, self._network.frame_stack)
                return newest.reshape(len(leaf), self.task.action.count) != 0
        if isinstance(observations, Mapping) and "action_mask" in observations:
            return observations["action_mask"]
        if self._mask_optional or not len(leaves[0]):
            return None
        raise InputError(
            f"{self._run.path}: this policy was trained with masks, and got none. Pass mask=, as "
            f"[batch, {self.task.action.count}] and true for the legal actions. If every action is, {MASK_OPTIONAL}."
        )

    def _require_like_the_log(self, observations: np.ndarray) -> None:
        (field,) = self.task.observation.fields
        vectors = field.newest_frame(observations, self._network.frame_stack).reshape(-1, *field.shape)
        checks = self._vector_checks
        if fault := checks.first_fault(vectors):
            name = checks.features[fault.feature].name
            element = checks.elements[fault.feature]
            raise InputError(
                f"observation[{fault.row}, {element}]: `{name}` is {vectors[fault.row, element]:g}{fault.problem}"
            )

    def _checked_state(self, state: Any, rewards: Any, batch_size: int) -> np.ndarray:
        """Returns a copy of the state, with the rewards in its last column."""
        advice = "Pass what initial_state or step returned, with a row for each observation."
        state = _checked_floats("state", state, (batch_size, self._network.state_size), advice)
        if rewards is not None:
            rewards = _checked_floats("rewards", rewards, (batch_size,), "Pass one for each observation.")
            if self._network.recurrent:
                state[:, -1] = rewards
        elif self._needs_rewards and state.any():
            raise InputError(
                f"{self._run.path}: this policy acts on the reward of the step before, so pass rewards=, one for "
                "each observation. If there are none to be had, train with agent.memory_inputs=[action]."
            )
        return state

    @functools.cached_property
    def _needs_rewards(self) -> bool:
        return "reward" in self.last_step_inputs

    # Running the network

    def _evaluate(self, inputs: _Inputs, state: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Returns the outputs of `_decide`. A large batch goes through the network in parts."""
        batch_size = inputs.batch_size
        if state is None:
            state = self.initial_state(batch_size)
        draws = self._generator.random((batch_size, self._draws_per_row), np.float32)
        batch_bytes = sum(leaf.nbytes for leaf in inputs.leaves)
        rows_per_call = max(1, _MAX_BATCH_BYTES * batch_size // max(batch_bytes, 1))
        arrays = (inputs.mask, draws, state, *inputs.leaves)
        if batch_size == 1 and self._network.is_slow_on_one_row:
            arrays = tuple(array.repeat(2, axis=0) for array in arrays)
            rows_per_call = 2
        parts = []
        for start in range(0, max(batch_size, 1), rows_per_call):  # an empty batch needs one call too
            tensors = [tf.constant(array[start : start + rows_per_call]) for array in arrays]
            parts.append(self._traced_decide(*tensors))
        return {name: np.concatenate([part[name] for part in parts])[:batch_size] for name in parts[0]}

    @property
    def _draws_per_row(self) -> int:
        """One uniform number says whether to explore, and each element of the action takes another."""
        return 1 + math.prod(self.task.action.field.shape)

    @functools.cached_property
    def _traced_decide(self) -> Callable[..., dict[str, tf.Tensor]]:
        """`_decide`, traced once for any batch size.

        It is a concrete function, because TensorFlow counts the traces of all policies together, and warns.
        """
        leaves = [
            tf.TensorSpec([None, *field.stacked_shape(self._network.frame_stack)], field.dtype)
            for field in self.task.observation.fields
        ]
        mask = tf.TensorSpec([None, self.task.action.count], tf.bool)
        draws = tf.TensorSpec([None, self._draws_per_row], tf.float32)
        state = tf.TensorSpec([None, self._network.state_size], tf.float32)
        return tf.function(self._decide, autograph=False).get_concrete_function(mask, draws, state, *leaves)

    def _decide(
        self, mask: tf.Tensor, draws: tf.Tensor, state: tf.Tensor, *leaves: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Returns the `greedy` and the `sampled` action, the state after each, and `q` if there are Q-values."""
        network = self._network
        observation = self.task.observation.nest(leaves)
        network_state = state if self.has_memory else None
        action_draws = draws[:, 1:]
        greedy = network.act(observation, mask, network_state)
        if self.has_q_values:
            explores = draws[:, 0] < self._config.exploration.final_epsilon
            if not self.task.action.discrete:
                explores = explores[:, None]
            action = tf.where(explores, random_action(mask, action_draws, self.task.action), greedy.action)
            sampled = greedy._replace(action=action)
            if network.recurrent:
                sampled = sampled._replace(state=network.recurrent.state_after(greedy.state, action))
        else:
            sampled = network.act(observation, mask, network_state, ActingKey(action_draws))
        outputs = {
            "greedy": greedy.action,
            "sampled": sampled.action,
            "greedy_state": greedy.state if self.has_memory else state,
            "sampled_state": sampled.state if self.has_memory else state,
        }
        if self.has_q_values:
            outputs["q"] = greedy.values.q
        return outputs


def _checked_mask(given: Any, batch_size: int, action: ActionSpec) -> np.ndarray:
    """Returns the mask as bools. None allows every action."""
    shape = (batch_size, action.count)
    if given is None:
        return np.ones(shape, bool)
    if action.continuous:
        raise InputError("mask lists legal choices, and this policy's actions are quantities. Leave it out.")
    if is_by_part(given, action):
        try:
            given = joined_part_masks(given, action, (batch_size,))
        except ValueError as error:
            raise InputError(f"mask: {error}.") from None
    flags = _flags_by_action(given, action.names)
    if flags.shape != shape:
        raise InputError(f"mask has shape {flags.shape}, and this batch needs {shape}.")
    mask = flags == 1
    is_flag = mask | (flags == 0)
    if not is_flag.all():
        row, column = np.argwhere(~is_flag)[0]
        raise InputError(
            f"mask holds {flags[row].tolist()[column]!r} in row {row}. Give a flag for each action, in their order: "
            "true or 1 if it is legal, and else false or 0."
        )
    element_starts = np.cumsum([0, *action.counts[:-1]])  # each element of a MultiDiscrete needs a choice
    allows_some = np.logical_or.reduceat(mask, element_starts, axis=1).all(1)
    if not allows_some.all():
        raise InputError(f"mask allows no action in row {int(np.argmin(allows_some))}.")
    return mask


def _flags_by_action(given: Any, actions: list[str]) -> np.ndarray:
    """Returns a mask as an array. The named columns of a DataFrame are put in the order of the actions."""
    try:
        flags = np.asarray(given)
    except ValueError:  # lists of different lengths
        raise InputError(
            "mask needs a flag for each action in every row, and its rows differ in length."
        ) from None
    labels = list(getattr(given, "column_names", getattr(given, "columns", [])))
    names = list(map(str, labels))
    if sorted(names) == sorted(actions):
        return flags[:, [names.index(action) for action in actions]]
    if labels != list(range(len(labels))):
        raise InputError(
            f"mask has the columns {listing(names)}. Name them for the actions: {listing(actions)}."
        )
    return flags


def _checked_floats(name: str, given: Any, shape: tuple[int, ...], advice: str) -> np.ndarray:
    """Returns a float32 copy, or raises unless it has this shape and is finite."""
    try:
        with np.errstate(over="ignore"):
            values = np.array(given, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} is no array of numbers. {advice}") from None
    if values.shape != shape:
        raise InputError(f"{name} has shape {values.shape}, and this batch needs {shape}. {advice}")
    if not np.isfinite(values).all():
        raise InputError(f"{name} is not finite in row {np.argwhere(~np.isfinite(values))[0, 0]}.")
    return values
