"""The one learner: gradient, allreduce, clipping, optimizer and target network, for any loss."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.agents.losses import LossFunction, Networks, built_in_loss
from hvd_rl.agents.own_loss import MAX_METRICS, load_loss
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.networks.compiling import compiled, has_long_backward_pass, suits_xla
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import Batch, RolloutBatch
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.optimizers import build_optimizer
from hvd_rl.training.reducer import Reducer

# What a chunk sums up begins with these, followed by each replica's non-finite flag, and the metrics.
_LEFT, _TOO_FAR, _NORM, _STOP, _FAULTY = range(5)


class Outcome(NamedTuple):
    """Of one chunk of updates. Equal on all ranks, but for the priorities and the time."""

    updates: int
    metrics: dict[str, float]  # summed over the updates
    priorities: np.ndarray  # [updates, samples]
    stop: bool  # some rank was asked to stop
    too_far: bool  # the policy has passed agent.max_kl
    not_finite: str | None  # what was not, and where
    allreduce_seconds: float


class _Tally(NamedTuple):
    """What one update of a chunk hands to the next, on the device."""

    running: tf.Tensor
    totals: tf.Tensor
    priorities: tf.Tensor


class Learner:
    def __init__(
        self,
        config: Config,
        task: TaskSpec,
        frame_stack: int,
        total_updates: int,
        plan: DevicePlan,
        reducer: Reducer,
        loss: LossFunction | None = None,
    ) -> None:
        self._config, self._plan, self._reducer, agent = config, plan, reducer, config.agent
        self.network = Network(agent, task, frame_stack, int(seeds(config.seed, "weights")[0]))
        has_target = agent.target_network and self.network.has_q_values
        self.target = self.network.twin() if has_target else self.network
        self._loss = loss or (load_loss(agent.loss) if agent.loss else built_in_loss(agent.name))
        self._optimizer = build_optimizer(config.optimizer, total_updates)
        self._optimizer.build(self.network.trainable_weights)
        self._target_copies = tf.Variable(0, dtype=tf.int64)
        self._metric_names: list[str] = []
        self._run: Any = None

    @property
    def target_copies(self) -> int:
        return int(self._target_copies.numpy())

    @property
    def learning_rate(self) -> float:
        return float(self._optimizer.learning_rate)

    def state(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(variable.numpy()) for name, variable in self._variables().items()}

    def restore(self, state: dict[str, np.ndarray], place: str) -> None:
        variables = self._variables()
        if {k: tuple(v.shape) for k, v in variables.items()} != {k: v.shape for k, v in state.items()}:
            raise InputError(
                f"{place}: its weights do not fit this network. Has agent.network's code changed?"
            )
        for name, variable in variables.items():
            variable.assign(state[name])

    def weights_sha256(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in self.network.arrays())).hexdigest()

    def _variables(self) -> dict[str, Any]:
        groups = {
            "online": self.network.weights,
            "target": [] if self.target is self.network else self.target.weights,
            "optimizer": self._optimizer.variables,
            "target_copies": [self._target_copies],
        }
        return {f"{name}/{i}": variable for name, group in groups.items() for i, variable in enumerate(group)}

    def learn(
        self, chunk: dict[str, Any], count: int, samples: range, batch_size: int, stop: bool
    ) -> Outcome:
        """Up to `count` updates from tensors [update, sample, ...]. Every rank calls it with the same count."""
        with tf.device(self._plan.device):
            inputs = chunk, tf.constant(count), tf.constant([count, stop], tf.float32)
        if self._run is None:
            self._samples, self._batch_size = samples, batch_size
            self._compile(inputs)
        replicas, shape = self._reducer.replicas, chunk["weight"].shape
        totals, priorities = np.split(self._run(*inputs).numpy(), [-shape.num_elements()])
        done, faulty = count - int(totals[_LEFT]), np.flatnonzero(totals[_FAULTY:][:replicas])
        not_finite = None if np.isfinite(totals[_NORM]) else "the gradient"
        if faulty.size:
            not_finite = "the loss" + f" on rank {' and '.join(map(str, faulty))}" * (replicas > 1)
        metrics = dict(zip(self._metric_names, totals[_FAULTY + replicas :].tolist(), strict=False))
        metrics["gradient_norm"] = float(totals[_NORM])
        flags = bool(totals[_STOP]), bool(totals[_TOO_FAR]), not_finite
        return Outcome(
            done, metrics, priorities.reshape(shape)[:done], *flags, self._reducer.seconds_spent(done)
        )

    def _compile(self, inputs: Any) -> None:
        """XLA for all that it speeds up, on both sides of a reducer that cannot be inside it."""
        config, plan, eager = self._config, self._plan, self._config.train.eager
        own_loss = bool(config.agent.loss)
        # With a user's code a lone gradient may be constant, and TensorFlow could optimise its collective away.
        self._overlap = has_long_backward_pass(self.network) and not own_loss and not plan.masks_updates
        self._join_frames = join = functools.partial(self.network.task.observation.join_frames, library=tf)
        example = tf.nest.map_structure(lambda column: column[0], inputs[0]), inputs[2]
        worth_trying = not eager and (plan.placement.on_gpu or not own_loss)
        xla = worth_trying and suits_xla(self.network, plan.device, self._gradient, example)
        self._whole = whole = xla and self._reducer.fits_in_xla
        self._gradient_step = compiled(self._gradient, eager=whole or not xla, xla=True)
        # TensorFlow's own transpose takes seven times as long over bytes.
        self._join_frames = compiled(join, eager=eager or xla, xla=True)
        self._apply_step = compiled(self._apply, eager=eager or whole, xla=True)
        run = compiled(self._updates, eager=eager, xla=whole)
        self._run = run if eager else run.get_concrete_function(*inputs)

    def _updates(self, chunk: dict[str, Any], count: tf.Tensor, orders: tf.Tensor) -> tf.Tensor:
        """`orders` holds the count and the stop flag on the device. The result is one tensor, to be fetched once."""
        masks, shape = self._plan.masks_updates, chunk["weight"].shape

        def update(index: tf.Tensor, tally: _Tally) -> tuple[tf.Tensor, _Tally]:
            columns = tf.nest.map_structure(lambda column: column[index], chunk)
            buckets, errors = self._gradient_step(columns, orders)
            tally = self._apply_step(self._reducer.combine(buckets), errors, tally, orders)
            if not masks:
                tf.cond(self._target_due(), self._move_target, lambda: None)
            return index + 1, tally

        def goes_on(index: tf.Tensor, tally: _Tally) -> tf.Tensor:
            # XLA asks a GPU after every turn, unless the number of turns is a constant.
            return index < (shape[0] if self._whole else count) if masks else tally.running

        totals = tf.pad(orders[:1], [[0, _FAULTY + self._reducer.replicas + MAX_METRICS]])
        start = tf.constant(0), _Tally(tf.constant(True), totals, tf.zeros(shape))
        # With parallel iterations, two allreduces of one name would be in flight.
        _, tally = tf.while_loop(goes_on, update, start, parallel_iterations=1)
        return tf.concat([tally.totals, tf.reshape(tally.priorities, [-1])], 0)

    def _gradient(self, columns: dict[str, Any], orders: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        """This replica's part of the gradient and of the report, packed for the reducer, and its priorities."""
        network, columns = self.network, dict(columns)
        for name in {"observation", "next_observation"} & columns.keys():
            columns[name] = self._join_frames(columns[name])
        weight = columns.pop("weight")
        batch = (RolloutBatch if self._config.agent.replay_free else Batch)(**columns)
        seed = tf.constant(seeds(self._config.seed, "loss")[0])
        key = Key(
            tf.stack([seed, tf.cast(self._optimizer.iterations, tf.int64)]), self._samples, self._batch_size
        )
        variables = [variable.value for variable in network.trainable_weights]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            result = self._loss(Networks(network, self.target, self._config.agent), batch, key)
            loss = tf.reduce_sum(weight * result.losses)
        gradients = tape.gradient(loss, variables)
        if all(gradient is None for gradient in gradients):
            raise InputError(
                "agent.loss: the loss does not depend on networks.online, so nothing would learn."
            )
        gradients = [
            tf.zeros_like(variable) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, variable in zip(gradients, variables, strict=True)
        ]
        metrics = {name: tf.reduce_sum(weight * value) for name, value in result.metrics.items()} | {
            "loss": loss
        }
        self._metric_names = list(metrics)
        faulty = tf.cast(~tf.math.is_finite(loss + tf.reduce_sum(result.priorities)), tf.float32)
        by_replica = faulty * tf.one_hot(self._reducer.index, self._reducer.replicas)
        report = tf.concat([orders[1:], by_replica, tf.stack([*metrics.values()])], 0)
        return self._reducer.pack(gradients, report, self._overlap), result.priorities

    def _apply(self, buckets: list[tf.Tensor], errors: tf.Tensor, tally: _Tally, orders: tf.Tensor) -> _Tally:
        variables, config, running = self.network.trainable_weights, self._config, tally.running
        gradients, report = self._reducer.unpack(buckets, variables)
        norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(gradient)) for gradient in gradients]))
        if limit := config.optimizer.max_gradient_norm:
            # Clip after the allreduce, or the update would depend on the rank count.
            gradients = [gradient * (limit / tf.maximum(norm, limit)) for gradient in gradients]
        if self._plan.masks_updates:
            with _undone_unless(running, [*variables, *self._optimizer.variables]):
                self._optimizer.apply(gradients, variables)
            with _undone_unless(running & self._target_due(), self._target_variables()):
                self._move_target()
        else:
            self._optimizer.apply(gradients, variables)
        flags, names = 1 + self._reducer.replicas, self._metric_names
        watched = config.agent.max_kl and "kl" in names
        too_far = report[flags + names.index("kl")] > config.agent.max_kl if watched else False
        own = tf.concat([[-1.0, tf.cast(too_far, tf.float32), norm], report], 0)
        totals = tally.totals + tf.where(
            running, tf.pad(own, [[0, tally.totals.shape[0] - own.shape[0]]]), 0.0
        )
        halt = too_far | (tf.reduce_sum(report[:flags]) > 0) | ~tf.math.is_finite(norm)
        priorities = tally.priorities
        if config.replay.prioritized:
            row = tf.range(priorities.shape[0], dtype=tf.float32) == orders[0] - tally.totals[_LEFT]
            priorities = tf.where(row[:, None], errors, priorities)
        return _Tally(running & ~halt & (totals[_LEFT] > 0), totals, priorities)

    def _target_variables(self) -> list[Any]:
        return [] if self.target is self.network else [*self.target.trainable_weights, self._target_copies]

    def _target_due(self) -> tf.Tensor:
        return self._optimizer.iterations % self._config.agent.target_period_updates == 0

    def _move_target(self) -> None:
        if self.target is self.network:
            return
        step = self._config.agent.target_step
        for own, source in zip(self.target.trainable_weights, self.network.trainable_weights, strict=True):
            own.value.assign(source.value if step == 1 else own.value + step * (source.value - own.value))
        self._target_copies.assign_add(1)


@contextlib.contextmanager
def _undone_unless(condition: tf.Tensor, variables: list[Any]) -> Iterator[None]:
    """In place of a branch, for which a GPU would have to tell the host the condition."""
    before = [tf.identity(variable) for variable in variables]
    yield
    for variable, old in zip(variables, before, strict=True):
        variable.assign(tf.where(condition, variable, old))
