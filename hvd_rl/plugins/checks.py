"""Reviews the user's network, loss or agent before the first update.

It finds what would not be trained, and what would make an update depend on the number of ranks.
"""

import math
from collections.abc import Iterator
from typing import Any

import keras

from hvd_rl.agents.agent import Loss, LossFunction, Networks, Objective
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.plugins import user_code_keys
from hvd_rl.plugins.split_trial import SplitTrial


def review(
    objectives: list[Objective],
    networks: Networks,
    loss_layer: keras.layers.Layer | None,
    sharing: Ranks | None,
) -> tuple[list[Objective], list[str]]:
    """Returns objectives that give the same update at any number of ranks, and warnings.

    `sharing` has the ranks among whose replicas each batch is split, if it is. They all call this together.
    """
    place = user_code_keys(networks.settings)
    if not place:
        return objectives, []
    warnings = list(_untrained_weights(objectives, networks.online))
    if not sharing:
        return objectives, warnings

    obstacles_by_rank = sharing.gather(
        [SplitTrial(objective.loss, networks, loss_layer).obstacle() for objective in objectives]
    )
    reviewed = []
    all_obstacles = set()
    for index, objective in enumerate(objectives):
        obstacles = {of_rank[index] for of_rank in obstacles_by_rank if of_rank[index]}
        reviewed.append(objective._replace(loss=_on_whole_batch(objective.loss)) if obstacles else objective)
        all_obstacles |= obstacles
    return reviewed, warnings + [f"{place}: {obstacle}" for obstacle in sorted(all_obstacles)]


def _untrained_weights(objectives: list[Objective], network: Network) -> Iterator[str]:
    """Yields a warning for each way in which some of the network's weights would never learn."""
    settings = network.settings
    if network.extra_outputs and not settings.has_user_loss:
        yield (
            f"agent.network: nothing reads the output {network.extra_outputs[0]} of {settings.network}, so the "
            "layers that only lead to it are not trained. An agent.loss finds it in `extras`."
        )
    trained = {id(weight) for objective in objectives for weight in objective.weights}
    untrained = [weight for weight in network.trainable_weights if id(weight) not in trained]
    if untrained and settings.is_plug_in:
        count = sum(math.prod(weight.shape) for weight in untrained)
        yield (
            f"agent.name: {settings.name}: no objective trains {count:,} of the weights, such as "
            f"{untrained[0].path}. List them in one, or freeze them with trainable=False."
        )


def _on_whole_batch(loss: LossFunction) -> LossFunction:
    """Returns a loss that every replica computes for the job's whole batch, keeping the results of its samples."""

    def whole_batch_loss(networks: Networks, batch: Any, key: Key) -> Loss:
        mode = networks.online.training
        assert mode is not None
        return mode.on_gathered_batch(lambda whole: loss(networks, whole, key.for_whole_batch()), batch)

    return whole_batch_loss
