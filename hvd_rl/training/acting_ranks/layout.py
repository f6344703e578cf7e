"""Divides a job's ranks into learners and acting ranks, and its envs among both."""

import socket
from pathlib import Path

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.cluster.devices import Placement
from hvd_rl.cluster.horovod.version import is_up_to_date
from hvd_rl.cluster.roles import Offer, choose_learners
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.runs.checkpoints.manifests import committed_numbers


def agree_on_learners(config: Config, run: Path, placement: Placement, coordinator: Coordinator) -> list[int]:
    """Returns the ranks that learn, as the launcher numbers them. This is the job's first collective."""
    ranks = coordinator.ranks
    if ranks.size == 1:
        return [0]
    offer = Offer(placement.gpu, max(committed_numbers(run / "checkpoints"), default=0))
    # Rank 0's settings count here. Ranks that were given others are refused later, with the difference.
    settings = (config.online, config.cluster.learners, config.actors.envs, bool(config.checkpoint.mirror))
    answers = ranks.gather_by_horovod([offer, socket.gethostname(), is_up_to_date(), settings])
    offer_fields, hosts, has_our_build, settings_by_rank = zip(*answers, strict=True)
    offers = [Offer(*fields) for fields in offer_fields]
    online, wanted, envs, has_mirror = settings_by_rank[0]

    learners = choose_learners(offers, wanted if online else wanted or ranks.size)
    if len(learners) == ranks.size:
        return learners
    place = config.place("cluster.learners")
    acting_count = ranks.size - len(learners)
    newest = max(range(ranks.size), key=lambda rank: offers[rank].checkpoint)
    problem = None
    if not online:
        problem = (
            f"{place}: an offline run has no envs to act in. Leave it out, or start only that many ranks."
        )
    elif envs < max(acting_count, len(learners)):
        sharers = f"{acting_count} acting ranks" if envs < acting_count else f"{len(learners)} learners"
        problem = f"{config.place('actors.envs')}: {envs} envs cannot be shared among {sharers}."
    elif len(learners) > 1 and not all(has_our_build):
        host = hosts[has_our_build.index(False)]
        problem = f"{place}: {host} has another build of Horovod. Run: hvd-rl install-horovod"
    elif not has_mirror and all(offers[rank].checkpoint < offers[newest].checkpoint for rank in learners):
        problem = (
            f"{run}: its newest checkpoint is on {hosts[newest]}, which would only act. Copy the folder from "
            f"there to {hosts[learners[0]]}, or set cluster.learners={ranks.size}."
        )
    if problem:
        coordinator.fail(InputError(problem))
    return learners


def acting_place(rank: int, size: int, learners: int | None) -> tuple[int, int] | None:
    """Returns a rank's number among those that have envs, and how many they are. For a mere learner it is None."""
    if learners is None or learners >= size:
        return rank, size
    return None if rank < learners else (rank - learners, size - learners)
