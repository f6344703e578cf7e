"""Chooses how a job spreads its updates over its ranks and devices."""

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import Config
from hvd_rl.learner.local_sgd import LocalSgdStrategy
from hvd_rl.learner.mirrored import MirroredStrategy, TpuStrategy
from hvd_rl.learner.strategy import Strategy, choose_gradient_sum
from hvd_rl.learner.xla_plan import Execution
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.schedule import Schedule


def choose_strategy(config: Config, ranks: Ranks, plan: DevicePlan) -> Strategy:
    """Returns the strategy: replicas in one process, local SGD, or else a sum of the gradients at every update.

    All ranks call this together.
    """
    placement = plan.placement
    sync_period = config.train.sync_period_updates
    execution = Execution(placement, masked=plan.masks_updates, eager=config.train.eager)
    if placement.replicas:
        return TpuStrategy(execution) if placement.on_tpu else MirroredStrategy(execution)
    if sync_period > 1 and ranks.size > 1:
        return LocalSgdStrategy(execution, ranks, sync_period, Schedule(config).round_updates)
    return Strategy(execution, choose_gradient_sum(ranks, placement))
