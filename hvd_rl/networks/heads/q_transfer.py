"""Carries Q-values over between networks that differ in their units, or in how many policies they hold."""

import numpy as np

from hvd_rl.networks.heads.q_head import QHead
from hvd_rl.networks.network import Network


def transferred(network: Network, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """`arrays` in the shapes of this network. Those that differ in any other way are returned as they are."""
    own, head = network.arrays(), network.heads.get("q")
    if not isinstance(head, QHead) or [array.shape for array in own] == [array.shape for array in arrays]:
        return arrays
    place = {id(weight): index for index, weight in enumerate(network.weights)}
    count = 1 + max(place[id(weight)] for weight in head.weights if weight.trainable)
    shared, rest = list(arrays[:count]), list(arrays[count:])
    units = rest.pop(0) if rest and rest[0].shape == (3,) else None
    choice = int(rest.pop(0)) if rest and rest[0].shape == () else None
    _, offset, spread = (1, 0, 1) if units is None or head.units is not None else units
    if len(shared) < count:
        return arrays
    for layer in head.output_layers:
        for index in (place[id(weight)] for weight in layer):
            array, width = shared[index], own[index].shape[-1] // head.policies
            if choice is not None:
                array = array[..., choice * width : (choice + 1) * width]
            shared[index] = np.tile(array * spread, head.policies)
    shared[place[id(head.output_layers[-1][1])]] += offset
    if [array.shape for array in shared] != [array.shape for array in own[:count]]:
        return arrays
    if head.units is not None and units is not None:
        own[count] = units
    # What follows the Q-values, such as a model of the logger, is kept if both have it and else starts afresh.
    first = 1 + place[id(head.weights[-1])]
    if [array.shape for array in rest] == [array.shape for array in own[first:]]:
        own[first:] = rest
    return shared + own[count:]
