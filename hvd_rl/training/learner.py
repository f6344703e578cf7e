"""The one learner: gradient, allreduce, clipping, optimizer and target network, for any loss."""

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.agents.losses import LossFunction, Networks, built_in_loss
from hvd_rl.agents.own_loss import MAX_METRICS, load_loss
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.networks.inference import compiled
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import Batch, RolloutBatch
from hvd_rl.specs.spaces import TaskSpec
from hvd_rl.training.gradient_buckets import GradientBuckets
from hvd_rl.training.optimizers import build_optimizer

_MAX_REPORT = MAX_METRICS + 4  # with the loss, the gradient norm and two flags


class Outcome(NamedTuple):
    """Of one chunk of updates. Equal on all ranks, but for the priorities and the time."""

    updates: int
    metrics: dict[str, float]  # summed over the updates
    priorities: np.ndarray  # [updates, samples]
    stop: bool  # some rank was asked to stop
    too_far: bool  # the policy has passed agent.max_kl
    not_finite: str | None  # what was not, and where
    allreduce_seconds: float


class Learner:
    def __init__(
        self,
        config: Config,
        task: TaskSpec,
        frame_stack: int,
        total_updates: int,
        ranks: Ranks,
        loss: LossFunction | None = None,
    ) -> None:
        self._config, self._ranks, agent = config, ranks, config.agent
        self.network = Network(agent, task, frame_stack, int(seeds(config.seed, "weights")[0]))
        has_target = agent.target_network and self.network.has_q_values
        self.target = self.network.twin() if has_target else self.network
        self._loss = loss or (load_loss(agent.loss) if agent.loss else built_in_loss(agent.name))
        self._optimizer = build_optimizer(config.optimizer, total_updates)
        self._optimizer.build(self.network.trainable_weights)
        self._target_copies = tf.Variable(0, dtype=tf.int64)
        self._metric_names: list[str] = []
        self._report_size = 0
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
        inputs = chunk, tf.constant(count), tf.constant(float(stop))
        if self._run is None:
            self._compile(inputs, samples, batch_size)
        with self._ranks.naming_lost_peers():
            done, totals, priorities, seconds = (value.numpy() for value in self._run(*inputs))
        names = [*self._metric_names, "gradient_norm"]
        *flags, too_far = totals[len(names) :]
        faulty = [str(rank) for rank, flag in enumerate(flags[1:]) if flag]
        not_finite = None
        if faulty:
            not_finite = "the loss" + (f" on rank {' and '.join(faulty)}" if self._ranks.size > 1 else "")
        elif not np.isfinite(totals[len(names) - 1]):
            not_finite = "the gradient"
        metrics = dict(zip(names, totals.tolist(), strict=False))
        flagged = bool(flags[0]), bool(too_far), not_finite
        return Outcome(int(done), metrics, priorities[:done], *flagged, float(seconds))

    def _compile(self, inputs: Any, samples: range, batch_size: int) -> None:
        """XLA for all that it speeds up. The allreduce cannot be inside it, and a user's loss may not compile."""
        config, eager = self._config, self._config.train.eager
        self._samples, self._batch_size = samples, batch_size
        small = self.network.suits_xla and not config.agent.loss
        whole = small and self._ranks.size == 1
        # With a user's code a lone gradient may be constant, and TensorFlow could optimise its collective away.
        overlap = self.network.name in ("nature", "impala") and not config.agent.loss
        self._buckets = GradientBuckets(self.network.trainable_weights, overlap=overlap)
        self._gradient_step = compiled(self._gradient, eager=eager or whole or not small, xla=True)
        # TensorFlow's own transpose takes seven times as long over bytes.
        join = functools.partial(self.network.task.observation.join_frames, library=tf)
        self._join_frames = compiled(join, eager=eager or small, xla=True)
        self._apply_step = compiled(self._apply, eager=eager or whole, xla=True)
        run = compiled(self._updates, eager=eager, xla=whole)
        self._run = run if eager else run.get_concrete_function(*inputs)

    def _updates(self, chunk: dict[str, Any], count: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def update(index: Any, halt: Any, totals: Any, priorities: Any, seconds: Any) -> tuple[Any, ...]:
            gradients, report, errors = self._gradient_step(
                tf.nest.map_structure(lambda column: column[index], chunk), stop
            )
            if self._ranks.size > 1:
                began = _time_after(gradients)
                gradients = self._sum_in_turn(gradients)
                seconds += _time_after(gradients) - began
            halt, report = self._apply_step(gradients, report)
            self._move_target_if_due()
            if self._config.replay.prioritized:
                priorities = tf.tensor_scatter_nd_update(priorities, [[index]], errors[None])
            totals += tf.pad(report, [[0, totals.shape[0] - report.shape[0]]])
            self._report_size = report.shape[0]
            return index + 1, halt, totals, priorities, seconds

        room = tf.zeros(_MAX_REPORT + self._ranks.size)
        start = (
            tf.constant(0),
            tf.constant(False),
            room,
            tf.zeros_like(chunk["weight"]),
            tf.zeros((), tf.float64),
        )
        # With parallel iterations, two allreduces of one name would be in flight.
        done, _, totals, priorities, seconds = tf.while_loop(
            lambda index, halt, *_: (index < count) & ~halt, update, start, parallel_iterations=1
        )
        return done, totals[: self._report_size], priorities, seconds

    def _sum_in_turn(self, buckets: list[tf.Tensor]) -> list[tf.Tensor]:
        sums: list[tf.Tensor] = []
        for bucket in buckets:
            with tf.control_dependencies(sums[-1:]):
                sums.append(self._ranks.sum(bucket))
        return sums

    def _gradient(
        self, columns: dict[str, Any], stop: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """This rank's part of the gradient and of the report, packed for several ranks, and its priorities."""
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
        by_rank = faulty * tf.one_hot(self._ranks.rank, self._ranks.size)
        report = tf.concat([tf.stack([*metrics.values(), stop]), by_rank], 0)
        if self._ranks.size > 1:
            gradients = self._buckets.pack(gradients, report)
        return gradients, report, result.priorities

    def _apply(self, gradients: list[tf.Tensor], report: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        variables, config = self.network.trainable_weights, self._config
        if self._ranks.size > 1:
            gradients, report = self._buckets.unpack(gradients)
        norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(gradient)) for gradient in gradients]))
        if limit := config.optimizer.max_gradient_norm:
            # Clip after the allreduce, or the update would depend on the rank count.
            gradients = [gradient * (limit / tf.maximum(norm, limit)) for gradient in gradients]
        self._optimizer.apply(gradients, variables)
        names = self._metric_names
        metrics, flags = report[: len(names)], report[len(names) :]
        watched = config.agent.max_kl and "kl" in names
        too_far = metrics[names.index("kl")] > config.agent.max_kl if watched else tf.constant(False)
        halt = too_far | (tf.reduce_sum(flags) > 0) | ~tf.math.is_finite(norm)
        return halt, tf.concat([metrics, norm[None], flags, tf.cast(too_far, tf.float32)[None]], 0)

    def _move_target_if_due(self) -> None:
        agent = self._config.agent
        if self.target is self.network:
            return

        def move() -> None:
            for own, source in zip(
                self.target.trainable_weights, self.network.trainable_weights, strict=True
            ):
                step = agent.target_step
                own.value.assign(source.value if step == 1 else own.value + step * (source.value - own.value))
            self._target_copies.assign_add(1)

        tf.cond(self._optimizer.iterations % agent.target_period_updates == 0, move, lambda: None)


def _time_after(tensors: list[tf.Tensor]) -> tf.Tensor:
    with tf.control_dependencies(tensors):
        return tf.timestamp()
