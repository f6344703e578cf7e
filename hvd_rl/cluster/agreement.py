"""Refuses a job whose ranks were not given the same experiment."""

from collections.abc import Mapping
from typing import Any

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.comparing import differences
from hvd_rl.errors import InputError


def require_agreement(coordinator: Coordinator, facts: Mapping[str, Any]) -> None:
    """Raises InputError on all ranks, with the difference, unless all pass the same facts."""
    first, *others = coordinator.ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        if lines := differences(first, other, ("on rank 0", f"on rank {rank}")):
            coordinator.fail(InputError(f"The ranks were not given the same experiment:{lines}"))
