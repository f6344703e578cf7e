"""A trained policy, loaded from its run folder. It needs neither Horovod nor the env."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.config.frames import is_frame
from hvd_rl.config.reading import ColumnSettings, ReadingSettings
from hvd_rl.console import Console
from hvd_rl.errors import InputError
from hvd_rl.networks.distributions import random_action
from hvd_rl.networks.outputs import ActingKey
from hvd_rl.serving.saved_run import SavedRun, open_run
from hvd_rl.specs.spaces import Field, TaskSpec

if TYPE_CHECKING:
    from hvd_rl.serving.table_history import TableHistory

_MAX_BATCH_BYTES = 8 << 20


def load_policy(run: str | os.PathLike[str], *, best: bool = False, trust_code: bool = False) -> "Policy":
    """The run's latest policy or, with `best`, the one that scored highest in its evaluations.

    If the run's config names code of its own, that is only imported with `trust_code`.
    """
    return Policy(open_run(Path(run), best=best, trust_code=trust_code))


class Policy:
    """Takes NumPy arrays with a leading batch axis, unscaled, with frames stacked as `make_env` stacks them.

    One that learned from a table also takes a DataFrame, an Arrow table or a dict of arrays, with the log's columns.
    """

    def __init__(self, run: SavedRun) -> None:
        self._saved, self._run, self._config = run, run.path, run.config
        self._network, self._tf = run.network(), import_tensorflow()
        self._console = Console()
        self._generator = np.random.default_rng(run.config.seed)
        self._far_features: set[str] = set()

    @property
    def task(self) -> TaskSpec:
        """Internal."""
        return self._network.task

    @property
    def columns(self) -> ColumnSettings:
        """Internal."""
        return self._config.dataset.columns

    @property
    def reading(self) -> ReadingSettings:
        """Internal."""
        return self._config.dataset

    @property
    def has_memory(self) -> bool:
        """Then it acts by `step`."""
        return bool(self._network.state_size)

    @property
    def has_q_values(self) -> bool:
        return self._network.has_q_values

    def act(self, observations: Any, mask: Any = None, deterministic: bool = True) -> np.ndarray:
        """The env's own action values. `mask` [batch, actions] is true for the legal ones.

        Without `deterministic`, a policy with probabilities is sampled, and a Q policy explores at the
        final epsilon of its training.
        """
        if self.has_memory:
            raise InputError(
                f"{self._run}: this policy has memory, so one observation is not enough. Begin an episode with "
                "state = policy.initial_state(batch), and then call actions, state = policy.step(observations, state)."
            )
        outputs = self._evaluate(*self._inputs(observations, mask, acting=True))
        return self.task.action.env_values(outputs["greedy" if deterministic else "sampled"])

    def initial_state(self, batch: int = 1) -> np.ndarray:
        """The state in which episodes begin: zeros, with a row for each. Without memory it has no columns."""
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
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `act`, with the state for the next step. Set a row of that to 0 when its episode has ended.

        `rewards` [batch] are those of the step before. They are ignored where an episode begins.
        """
        mask, leaves = self._inputs(observations, mask, acting=True)
        outputs = self._evaluate(mask, leaves, self._checked_state(state, rewards, len(mask)))
        kind = "greedy" if deterministic else "sampled"
        return self.task.action.env_values(outputs[kind]), outputs[f"{kind}_state"]

    def q_values(self, observations: Any, state: Any = None, *, rewards: Any = None) -> np.ndarray:
        """[batch, actions], in the order of the env's actions. With memory it takes what `step` does."""
        if not self.has_q_values:
            instead = "step" if self.has_memory else "act"
            raise InputError(
                f"{self._run}: {self._config.agent.name} learns no Q-values. Use {instead} instead."
            )
        if self.has_memory and state is None:
            raise InputError(
                f"{self._run}: this policy has memory, so call q_values(observations, state), with the state that "
                "you give to policy.step."
            )
        mask, leaves = self._inputs(observations, None, acting=False)
        state = None if state is None else self._checked_state(state, rewards, len(mask))
        return self._evaluate(mask, leaves, state)["q"]

    @property
    def last_step_inputs(self) -> list[str]:
        """Internal. Those of `action` and `reward` that its decisions depend on."""
        memory, wanted = self._network.recurrent, self._config.agent.memory_inputs
        return [name for name in wanted if memory and (name == "action" or memory.needs_rewards)]

    def along_episodes(
        self, observations: np.ndarray, mask: np.ndarray | None, history: "TableHistory"
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Internal. The action and Q-values for each row of a table, after the rows before it in its episode."""
        mask, leaves = self._inputs(observations, mask, acting=True)
        state, parts = self.initial_state(len(history.turns[0])), []
        for rows in history.turns:
            outputs = self._evaluate(mask[rows], [leaf[rows] for leaf in leaves], state[: len(rows)])
            state, last = outputs["greedy_state"], history.steps[rows]
            parts.append({name: outputs[name] for name in outputs.keys() & {"greedy", "q"}})
            if self._network.recurrent:  # it goes on from what was really done, as far as the table says
                np.copyto(state[:, -last.shape[1] :], last, where=~np.isnan(last))
        places = np.argsort(np.concatenate(history.turns))
        joined = {name: np.concatenate([part[name] for part in parts])[places] for name in parts[0]}
        return self.task.action.env_values(joined["greedy"]), joined.get("q")

    def make_env(self, **kwargs: Any) -> Any:
        """The evaluation env, whose observations this policy takes once they have a batch axis."""
        from hvd_rl.envs.stacked_env import make_stacked_env

        recipe = self._saved.recipe(in_actors=False)
        recipe = dataclasses.replace(recipe, kwargs=recipe.kwargs | kwargs)
        return make_stacked_env(recipe, self.task.observation, self._network.frame_stack)

    def _inputs(self, observations: Any, mask: Any, *, acting: bool) -> tuple[np.ndarray, list[np.ndarray]]:
        """The mask, and each field's array."""
        spec, action = self.task.observation, self.task.action
        if spec.features and is_frame(observations):
            from hvd_rl.serving.table_inputs import frame_inputs

            wanted = acting and mask is None
            observations, own = frame_inputs(
                observations, self.task, self.columns, self._console.warn, masks=wanted
            )
            mask = own if wanted else mask
        leaves = [self._checked(*pair) for pair in zip(spec.fields, spec.flatten(observations), strict=True)]
        count = len(leaves[0])
        if any(len(leaf) != count for leaf in leaves):
            raise InputError(
                f"The observation's arrays differ in batch size: {[len(leaf) for leaf in leaves]}."
            )
        if spec.features and self._network.frame_stack == 1:
            self._warn_of_far_features(leaves[0])
        if mask is None and self.task.masked and isinstance(observations, Mapping):
            mask = observations.get("action_mask")
            for field, leaf in zip(spec.fields, leaves, strict=True):
                if field.path == ("action_mask",):
                    mask = field.newest_frame(leaf, self._network.frame_stack).reshape(count, action.count)
        mask = np.ones((count, action.count), bool) if mask is None else np.asarray(mask) != 0
        if mask.shape != (count, action.count):
            raise InputError(f"mask has shape {mask.shape}, and this batch needs {(count, action.count)}.")
        if not mask.any(1).all():
            raise InputError(f"mask allows no action in row {int(np.argmin(mask.any(1)))}.")
        return mask, leaves

    def _checked_state(self, state: Any, rewards: Any, count: int) -> np.ndarray:
        """A copy, which holds the rewards."""
        cure = "Pass what initial_state or step returned, with a row for each observation."
        state = _floats("state", state, (count, self._network.state_size), cure)
        if rewards is not None:
            rewards = _floats("rewards", rewards, (count,), "Pass one for each observation.")
            if self._network.recurrent:
                state[:, -1] = rewards
        elif self._needs_rewards and state.any():
            self._console.warn(
                f"{self._run}: this policy learned to act on the last reward, and their mean stands in for it, so "
                "its actions may be poor. Pass rewards= to step, or train with agent.memory_inputs=[action]."
            )
        return state

    @functools.cached_property
    def _needs_rewards(self) -> bool:
        return "reward" in self.last_step_inputs

    def _evaluate(
        self, mask: np.ndarray, leaves: list[np.ndarray], state: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        count, action = len(mask), self.task.action
        state = self.initial_state(count) if state is None else state
        draws = self._generator.random((count, 1 + int(np.prod(action.field.shape))), np.float32)
        step = max(1, _MAX_BATCH_BYTES * count // max(sum(leaf.nbytes for leaf in leaves), 1))
        parts = [
            self._call(
                *(self._tf.constant(array[start : start + step]) for array in (mask, draws, state, *leaves))
            )
            for start in range(0, max(count, 1), step)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @functools.cached_property
    def _call(self) -> Any:
        """Traced once, for any batch size. TensorFlow counts the traces of all policies together, and warns."""
        tf, action, frames = self._tf, self.task.action, self._network.frame_stack
        leaves = [
            tf.TensorSpec([None, *f.stacked_shape(frames)], f.dtype) for f in self.task.observation.fields
        ]
        mask = tf.TensorSpec([None, action.count], tf.bool)
        draws = tf.TensorSpec([None, 1 + int(np.prod(action.field.shape))], tf.float32)
        state = tf.TensorSpec([None, self._network.state_size], tf.float32)
        return tf.function(self._outputs, autograph=False).get_concrete_function(mask, draws, state, *leaves)

    def _warn_of_far_features(self, vectors: np.ndarray) -> None:
        """At most a hundredth of the log itself can lie ten deviations out, so this is likely another unit."""
        from hvd_rl.serving.table_inputs import far_features

        for layer in self._network.standardizers[:1]:
            shift, scale, limit = (
                own.numpy().astype(float) for own in (layer.shift, layer.scale, layer.limit)
            )
            names = far_features(self.task.observation.features, np.abs((vectors - shift) * scale) > limit)
            for name in (name for name in names if name not in self._far_features):
                self._far_features.add(name)
                self._console.warn(
                    f"`{name}` lies far outside the values in the policy's log, so its actions may be poor. "
                    "Is it in the same unit?"
                )

    def _checked(self, field: Field, leaf: np.ndarray) -> np.ndarray:
        shape = field.stacked_shape(self._network.frame_stack)
        if leaf.ndim == 0 or leaf.shape[1:] != shape or leaf.dtype.kind not in "biuf":
            wanted = ", ".join(["batch", *map(str, shape)])
            raise InputError(
                f"{field.name} is {leaf.dtype}{list(leaf.shape)}, and the policy takes [{wanted}]."
            )
        with np.errstate(all="ignore"):
            cast = leaf.astype(field.dtype, copy=False)
        known = cast[~np.isnan(cast)] if self.task.observation.features else cast
        if not (np.isfinite(known).all() if cast.dtype.kind == "f" else np.array_equal(cast, leaf)):
            raise InputError(f"{field.name} holds values that are no finite {field.dtype}. Pass it unscaled.")
        return cast

    def _outputs(self, mask: Any, draws: Any, state: Any, *leaves: Any) -> dict[str, Any]:
        tf, network, observation = self._tf, self._network, self.task.observation.nest(leaves)
        given = state if self.has_memory else None
        greedy = network.act(observation, mask, given)
        if self.has_q_values:
            explores = draws[:, 0] < self._config.exploration.final_epsilon
            action = tf.where(explores, random_action(mask, draws[:, 1:], self.task.action), greedy.action)
            following = (
                network.recurrent.state_after(greedy.state, action) if network.recurrent else greedy.state
            )
            sampled = greedy._replace(action=action, state=following)
        else:
            sampled = network.act(observation, mask, given, ActingKey(draws[:, 1:]))
        outputs = {"q": greedy.values.q} if self.has_q_values else {}
        for kind, decision in {"greedy": greedy, "sampled": sampled}.items():
            outputs |= {kind: decision.action, f"{kind}_state": decision.state if self.has_memory else state}
        return outputs


def _floats(name: str, given: Any, shape: tuple[int, ...], cure: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            values = np.array(given, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} is no array of numbers. {cure}") from None
    if values.shape != shape:
        raise InputError(f"{name} has shape {values.shape}, and this batch needs {shape}. {cure}")
    if not np.isfinite(values).all():
        raise InputError(f"{name} is not finite in row {np.argwhere(~np.isfinite(values))[0, 0]}.")
    return values
