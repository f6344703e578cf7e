"""Makes a rank's store for an online run, if its host has the memory."""

import itertools
import socket

from hvd_rl.agents.agent import Agent
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import free_address_bytes, free_host_memory_bytes
from hvd_rl.config.settings import Config
from hvd_rl.console import bytes_text
from hvd_rl.errors import InputError
from hvd_rl.networks.recurrent.core import memory_size
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.offline_data import OfflineData
from hvd_rl.specs.rows import MEMORY, Column, row_bytes, row_columns
from hvd_rl.specs.spaces import TaskSpec

_PRIORITY_BYTES = 5  # a row's leaf and its share of the tree
_USABLE_MEMORY = 0.95


def online_buffer(
    config: Config,
    agent: Agent,
    task: TaskSpec,
    frame_stack: int,
    capacities: list[int],
    data: OfflineData | None,
    coordinator: Coordinator,
) -> tuple[ReplayBuffer, str]:
    columns = row_columns(task) | dict(agent.columns)
    if config.agent.memory != "none":
        columns[MEMORY] = Column((memory_size(agent, task),), "float32")
    each, extra = row_bytes(columns) + _PRIORITY_BYTES * config.replay.prioritized, data.rows if data else 0
    _require_memory(config, agent.sampler.size_key, sum(capacities) * each, extra * each, coordinator)
    streams = capacities + [max(extra, 1)] * (data is not None)
    buffer = coordinator.run_here(
        lambda: ReplayBuffer.empty(columns, streams, frame_stack, task.action.count)
    )
    if data:
        coordinator.run_in_background(lambda: data.copy_into(buffer, len(capacities)))
    holding = f"{len(capacities)} envs, {agent.sampler.name} of {sum(capacities):,} steps"
    holding += f" and {len(buffer):,} from the dataset" * (data is not None)
    return buffer, f"{holding} ({bytes_text(sum(streams) * each)})"


def _require_memory(
    config: Config, key: str, replay_bytes: int, dataset_bytes: int, coordinator: Coordinator
) -> None:
    """Checked before anything is allocated: pages are only touched as the replay fills, hours later."""
    own = [replay_bytes, dataset_bytes]
    limits = [f"rank {coordinator.ranks.rank} under ulimit -v", *own, free_address_bytes()]
    reports = [
        *itertools.chain(
            *coordinator.ranks.gather([[socket.gethostname(), *own, free_host_memory_bytes()], limits])
        )
    ]
    for host in dict.fromkeys(report[0] for report in reports):
        _, replays, datasets, frees = zip(*(report for report in reports if report[0] == host), strict=True)
        free = min(frees) * _USABLE_MEMORY
        if sum(replays) + sum(datasets) <= free:
            continue
        steps = config.value(key)
        fits = int(steps * (free - sum(datasets)) / sum(replays))
        rounded = fits - fits % 10 ** max(len(str(fits)) - 2, 0)
        cure = f"Use at most {rounded:,}" if fits > 0 else "Lower dataset.fraction"
        coordinator.fail(
            InputError(
                f"{config.place(key)}: {steps:,} steps{' and the dataset' * any(datasets)} need "
                f"{bytes_text(sum(replays) + sum(datasets))} on {host}, which has {bytes_text(min(frees))} free."
                f"\n{cure}, or add hosts."
            )
        )
