"""Builds a learner and its update loop for ranks that share each batch, which is the default.

`local_sgd.py` and `mirrored.py` have the two other strategies.
"""

from collections.abc import Callable

from hvd_rl.cluster.collectives import Allreduce, Ranks
from hvd_rl.cluster.devices import Placement
from hvd_rl.config.settings import OptimizerSettings
from hvd_rl.learner.allreduce import DirectSum, GradientSum, NegotiatedSum, NoSum
from hvd_rl.learner.learner import BatchPart, Columns, Learner
from hvd_rl.learner.sharding import ShardedSum, can_shard
from hvd_rl.learner.update import BranchingUpdate, MaskedUpdate, Update
from hvd_rl.learner.update_loop import ChunkRunner, UpdateLoop
from hvd_rl.learner.xla_plan import Execution, XlaPlan, plan_xla
from hvd_rl.networks.network import Network


def choose_gradient_sum(ranks: Ranks, placement: Placement) -> GradientSum:
    """Returns the quickest exact sum that the job can have. All ranks call this together."""
    if ranks.size == 1:
        return NoSum()
    allreduce = Allreduce(ranks, placement)
    if not allreduce.direct:
        return NegotiatedSum(ranks, allreduce, placement)
    sum_class = ShardedSum if can_shard(allreduce.direct) else DirectSum
    return sum_class(ranks, allreduce, allreduce.direct)


class Strategy:
    """Each rank computes the gradient of its part of every batch, and all apply the sum."""

    def __init__(self, execution: Execution, gradient_sum: GradientSum) -> None:
        self._execution = execution
        self._gradient_sum = gradient_sum
        self.description = gradient_sum.description  # for the job's header
        self.splits_batches = gradient_sum.total is not None

    def learner(
        self,
        make_network: Callable[[], Network],
        optimizer: OptimizerSettings,
        total_updates: int,
        seed: int = 0,
    ) -> Learner:
        """Builds the learner. It calls `make_network` itself, since a strategy may decide where variables lie."""
        return Learner(make_network(), optimizer, total_updates, seed, self._gradient_sum.make_optimizer)

    def chunk_period(self, round_updates: int) -> int:
        """Returns the number of this rank's updates that no chunk may reach across."""
        return round_updates

    def update_loop(self, learner: Learner, samples: range, batch_size: int) -> ChunkRunner:
        """Returns what runs the learner's updates. `samples` are the places in the job's batch that this rank draws."""
        return self._loop(learner, BatchPart(samples, batch_size, self._gradient_sum.total))

    def _loop(self, learner: Learner, part: BatchPart, *, finishes_updates: bool = True) -> UpdateLoop:
        def make_update(example: Columns) -> tuple[Update, XlaPlan]:
            plan = plan_xla(learner, self._execution, self._gradient_sum, part, example)
            update_class = MaskedUpdate if self._execution.masked else BranchingUpdate
            return update_class(
                learner, self._gradient_sum, part, plan, finishes_updates=finishes_updates
            ), plan

        assert isinstance(part.samples, range)
        return UpdateLoop(learner, self._execution, self._gradient_sum, part.samples, make_update)
