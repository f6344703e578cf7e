"""Several replicas in one process, under tf.distribute: the GPUs of a host, a TPU's cores, or logical CPUs.

The process is one rank. It draws the batches that one rank would, and each replica takes a part of every batch.
Each has its own copy of all variables. The copies stay equal, because all apply the same summed gradient.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from hvd_rl.cluster.devices import picks_kernels_by_timing
from hvd_rl.cluster.host import free_shared_memory_bytes
from hvd_rl.cluster.nccl import lacks_shared_memory
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.errors import InputError
from hvd_rl.learner.allreduce import BucketSum
from hvd_rl.learner.learner import BatchPart, Columns, Learner
from hvd_rl.learner.optimizers import Optimizer
from hvd_rl.learner.replica_optimizer import step_locally
from hvd_rl.learner.stats import LoopState
from hvd_rl.learner.strategy import Strategy
from hvd_rl.learner.update import MaskedUpdate, UpdateFunction
from hvd_rl.learner.update_loop import ChunkRunner, UpdateLoop
from hvd_rl.learner.xla_plan import Execution, XlaPlan, plan_xla
from hvd_rl.networks.batch_parts import EqualPart, Samples
from hvd_rl.networks.network import Network
from hvd_rl.plugins import user_code_keys
from hvd_rl.specs.shares import share


class _ReplicaSum(BucketSum):
    """The sum as one replica sees it, which is the only place where it meets the others."""

    def __init__(
        self, replicas: int, index: int | tf.Tensor = 0, *, kernels_may_differ: bool = False
    ) -> None:
        self.replicas = replicas
        self.index = index
        self.kernels_may_differ = kernels_may_differ
        self.total = self._total

    def sum(self, buckets: list[tf.Tensor]) -> list[tf.Tensor]:
        return [self._total(bucket) for bucket in buckets]

    def _total(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, tensor)


class _ReplicatedStrategy(Strategy, abc.ABC):
    """Builds the learner with a copy of each variable on every device, and runs each update on all of them."""

    def __init__(self, execution: Execution) -> None:
        self._replicas = len(execution.placement.replicas)
        super().__init__(execution, _ReplicaSum(self._replicas))

    @property
    @abc.abstractmethod
    def distribution(self) -> tf.distribute.Strategy:
        """TensorFlow's strategy. It is made at its first use, since that fixes TensorFlow's threads."""

    @abc.abstractmethod
    def _index_and_samples(self, batch_size: int) -> tuple[int | tf.Tensor, Samples]:
        """Returns the number of the replica that is being traced or run, and its places in the batch."""

    def learner(
        self,
        make_network: Callable[[], Network],
        optimizer: OptimizerSettings,
        total_updates: int,
        seed: int = 0,
    ) -> Learner:
        def make_optimizer(rule: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]) -> Optimizer:
            self._require_copies(weights, network)
            return Optimizer(rule, weights)

        with self.distribution.scope(), tf.variable_creator_scope(_assigned_by_each_replica):
            network = make_network()
            learner = Learner(network, optimizer, total_updates, seed, make_optimizer)
        self._require_copies(learner.moving_weights, network)
        for built_optimizer in learner.optimizers:
            for rule in built_optimizer.rules:
                step_locally(rule)
        return learner

    def _require_copies(self, weights: Sequence[keras.Variable], network: Network) -> None:
        for weight in weights:
            if not self._on_each_device([weight.value]):
                raise InputError(
                    f"{user_code_keys(network.settings)} learns weights that were made before training, such as "
                    f"{weight.path}, so cluster.replicas cannot copy them to each device. Create the layers "
                    "inside the function or class."
                )

    def update_loop(self, learner: Learner, samples: range, batch_size: int) -> ChunkRunner:
        self._gradient_sum.kernels_may_differ = picks_kernels_by_timing(self._execution.placement)

        def make_update(example: Columns) -> tuple[UpdateFunction, XlaPlan]:
            # The first replica's part stands for all, so what is tried out reads that replica's variables.
            samples = share(batch_size, self._replicas, 0)
            part = BatchPart(samples, batch_size, self._gradient_sum.total)
            example = _rows(example, samples)
            with tf.distribute.ReplicaContext(self.distribution, 0):
                plan = plan_xla(
                    learner, self._execution, self._gradient_sum, part, example, self._on_each_device
                )
            return self._on_all_replicas(functools.partial(self._update, learner, plan, batch_size)), plan

        return UpdateLoop(learner, self._execution, self._gradient_sum, samples, make_update)

    def _update(
        self,
        learner: Learner,
        plan: XlaPlan,
        batch_size: int,
        columns: Columns,
        state: LoopState,
        request: tf.Tensor,
    ) -> LoopState:
        """Runs one replica's update, in which it changes only its own copies of the variables."""
        index, samples = self._index_and_samples(batch_size)
        gradient_sum = _ReplicaSum(
            self._replicas, index, kernels_may_differ=self._gradient_sum.kernels_may_differ
        )
        update = MaskedUpdate(learner, gradient_sum, BatchPart(samples, batch_size, gradient_sum.total), plan)
        return update(columns, state, request)

    def _on_all_replicas(self, update: UpdateFunction) -> UpdateFunction:
        """Returns an update of the whole batch, which deals its samples out and joins their priorities again."""
        distribution = self.distribution
        without_autograph = tf.autograph.experimental.do_not_convert(update)

        def replicated(columns: Columns, state: LoopState, request: tf.Tensor) -> LoopState:
            def arguments(
                context: tf.distribute.experimental.ValueContext,
            ) -> tuple[Columns, LoopState, tf.Tensor]:
                rows = share(state.priorities.shape[1], self._replicas, context.replica_id_in_sync_group)
                priorities = state.priorities[:, rows.start : rows.stop]
                return _rows(columns, rows), state._replace(priorities=priorities), request

            dealt = distribution.experimental_distribute_values_from_function(arguments)
            states = distribution.experimental_local_results(distribution.run(without_autograph, dealt))
            return states[0]._replace(priorities=tf.concat([part.priorities for part in states], 1))

        return replicated

    def _on_each_device(self, variables: Sequence[tf.Variable]) -> bool:
        """Returns whether all have a copy on each device. What the user's code made before training has not."""
        containers = map(self.distribution.extended.value_container, variables)
        return all(isinstance(container, tf.distribute.DistributedValues) for container in containers)


class MirroredStrategy(_ReplicatedStrategy):
    """Replicas on GPUs or logical CPUs. Each one's update is traced apart, so their parts may differ in size."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        on_gpu = execution.placement.on_gpu
        free = free_shared_memory_bytes()
        self._nccl = on_gpu and not lacks_shared_memory(self._replicas, free)
        way = "NCCL" if self._nccl else "summed on the first"
        if on_gpu and not self._nccl:
            way += f", because /dev/shm has only {free // 2**20} MB free. For NCCL, give Docker --shm-size=2g"
        kind = "GPUs" if on_gpu else "logical CPUs"
        self.description = f"{self._replicas} replicas share each batch, on {kind}: {way}"

    @property
    def distribution(self) -> tf.distribute.Strategy:
        return _mirrored_distribution(self._execution.placement.replicas, self._nccl)

    def _index_and_samples(self, batch_size: int) -> tuple[int, Samples]:
        index = int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
        return index, share(batch_size, self._replicas, index)


class TpuStrategy(_ReplicatedStrategy):
    """Replicas on a TPU's cores, which all run one program, on equal parts of the batch."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        cores = "1 TPU core" if self._replicas == 1 else f"{self._replicas} TPU cores"
        self.description = f"updates run on {cores}, which hvd_rl has never been tested on"

    @property
    def distribution(self) -> tf.distribute.Strategy:
        return _tpu_distribution(self._replicas)

    def _index_and_samples(self, batch_size: int) -> tuple[tf.Tensor, Samples]:
        index = tf.distribute.get_replica_context().replica_id_in_sync_group
        return index, EqualPart(index, batch_size // self._replicas)


# A process keeps these, because variables that the user's file has made belong to one for good.
@functools.cache
def _mirrored_distribution(devices: tuple[str, ...], nccl: bool) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(devices, None if nccl else tf.distribute.ReductionToOneDevice())


@functools.cache
def _tpu_distribution(cores: int) -> tf.distribute.Strategy:
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    assignment = tf.tpu.experimental.DeviceAssignment.build(topology, num_replicas=cores)
    return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=assignment)


def _rows(columns: Columns, rows: range) -> Columns:
    """Returns these samples. It slices, because a GPU cannot `tf.split` bytes or flags without the host."""
    return tf.nest.map_structure(lambda column: column[rows.start : rows.stop], columns)


def _assigned_by_each_replica(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Creates a variable whose copies each replica assigns by itself.

    Keras would have the replicas meet to assign some, such as an optimizer's count.
    """
    plain = {"aggregation": tf.VariableAggregation.NONE, "synchronization": tf.VariableSynchronization.AUTO}
    return create(**options | plain)
