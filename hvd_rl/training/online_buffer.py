"""Makes a rank's replay buffer for an online run, if its host has the memory."""

import socket
from typing import NamedTuple

from hvd_rl.agents.agent import Agent
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.host import free_address_bytes, free_host_memory_bytes
from hvd_rl.config.settings import Config
from hvd_rl.console import bytes_text, count_text
from hvd_rl.errors import InputError
from hvd_rl.networks.recurrent.core import recurrent_state_size
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.offline_data import OfflineData
from hvd_rl.specs.hindsight import hindsight_columns
from hvd_rl.specs.rows import GREEDY, RECURRENT_STATE, Column, row_bytes, row_columns
from hvd_rl.specs.spaces import TaskSpec

_PRIORITY_BYTES = 5  # a row's leaf and its share of the tree
_USABLE_MEMORY_SHARE = 0.95


class _Demand(NamedTuple):
    """What one rank needs of a supply of memory, which is its host's or its own address space."""

    supply: str  # its name in a message; ranks that give the same name share it
    free_bytes: float
    replay_bytes: int
    dataset_bytes: int


def online_buffer(
    config: Config,
    agent: Agent,
    task: TaskSpec,
    frame_stack: int,
    capacities: list[int],
    data: OfflineData | None,
    coordinator: Coordinator,
) -> tuple[ReplayBuffer, str]:
    """Returns the buffer, and its description for the job's header. All ranks call this together.

    The buffer has a stream for each env, of the size in `capacities`. One more holds the `data`, if there is any.
    """
    columns = row_columns(task) | hindsight_columns(config.replay.hindsight_goals) | dict(agent.columns)
    if config.agent.recurrent:
        columns[RECURRENT_STATE] = Column((recurrent_state_size(agent, task),), "float32")
    if agent.cuts_returns:
        columns[GREEDY] = Column((), "bool")
    bytes_per_row = row_bytes(columns)
    if config.replay.prioritized:
        bytes_per_row += _PRIORITY_BYTES
    replay_rows = sum(capacities)
    dataset_rows = data.rows if data else 0
    _require_memory(
        config, agent.sampler.size_key, replay_rows * bytes_per_row, dataset_rows * bytes_per_row, coordinator
    )

    stream_capacities = list(capacities)
    if data is not None:
        stream_capacities.append(max(dataset_rows, 1))
    buffer = coordinator.run_here(
        lambda: ReplayBuffer.empty(columns, stream_capacities, frame_stack, task.action.count)
    )
    description = f"{agent.sampler.name} of {replay_rows:,} steps from {count_text(len(capacities), 'env')}"
    if data is not None:
        dataset_stream = len(capacities)
        coordinator.run_in_background(lambda: data.copy_into(buffer, dataset_stream))
        description += f" and {len(buffer):,} from the dataset"
    return buffer, f"{description} ({bytes_text(sum(stream_capacities) * bytes_per_row)})"


def _require_memory(
    config: Config, size_key: str, replay_bytes: int, dataset_bytes: int, coordinator: Coordinator
) -> None:
    """Raises InputError on all ranks if the buffers do not fit on a host, or in a rank's address space.

    This comes before any allocation, which would succeed: pages are only touched as the replay fills, hours later.
    """
    address_space = f"rank {coordinator.ranks.rank} under ulimit -v"
    local_demands = [
        _Demand(socket.gethostname(), free_host_memory_bytes(), replay_bytes, dataset_bytes),
        _Demand(address_space, free_address_bytes(), replay_bytes, dataset_bytes),
    ]
    by_supply: dict[str, list[_Demand]] = {}
    for rank_demands in coordinator.ranks.gather(local_demands):
        for fields in rank_demands:
            demand = _Demand(*fields)
            by_supply.setdefault(demand.supply, []).append(demand)

    for supply, demands in by_supply.items():
        total = _Demand(
            supply,
            free_bytes=min(demand.free_bytes for demand in demands),
            replay_bytes=sum(demand.replay_bytes for demand in demands),
            dataset_bytes=sum(demand.dataset_bytes for demand in demands),
        )
        if total.replay_bytes + total.dataset_bytes > total.free_bytes * _USABLE_MEMORY_SHARE:
            coordinator.fail(_too_little_memory(config, size_key, total))


def _too_little_memory(config: Config, size_key: str, demand: _Demand) -> InputError:
    """Returns the refusal, which names a value of `size_key` that would fit."""
    steps = config.value(size_key)
    room_for_replay = demand.free_bytes * _USABLE_MEMORY_SHARE - demand.dataset_bytes
    fitting_steps = int(steps * room_for_replay / demand.replay_bytes)
    advice = (
        f"Use at most {_two_leading_digits(fitting_steps):,}"
        if fitting_steps > 0
        else "Lower dataset.fraction"
    )
    contents = f"{steps:,} steps and the dataset" if demand.dataset_bytes else f"{steps:,} steps"
    return InputError(
        f"{config.place(size_key)}: {contents} need {bytes_text(demand.replay_bytes + demand.dataset_bytes)} "
        f"on {demand.supply}, which has {bytes_text(demand.free_bytes)} free.\n{advice}, or add hosts."
    )


def _two_leading_digits(number: int) -> int:
    """Rounds down: 3,187,042 becomes 3,100,000."""
    unit = 10 ** max(len(str(number)) - 2, 0)
    return number - number % unit
