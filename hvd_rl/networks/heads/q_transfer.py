"""Carries Q-values over between networks that differ in their units, or in how many policies they hold."""

import numpy as np

from hvd_rl.networks.heads.q_head import QHead
from hvd_rl.networks.network import Network
from hvd_rl.networks.weights import Weights, head_names, head_of, with_head_renamed

_UNITS = "heads/q/units"
_CHOICE = "heads/q/choice"


def with_same_q_values(network: Network, source: Weights) -> Weights:
    """Returns weights for `network` under which it has the Q-values of the policy that `source` is from.

    What differs in any other way is left as it is, for loading to refuse.
    """
    if head_names(source) == ["policy"]:  # a cloned policy's logits rank the actions as Q-values would
        source = with_head_renamed(source, "policy", "q")
    fresh = network.state_dict()
    head = network.heads.get("q")
    if not isinstance(head, QHead) or _shapes(source) == _shapes(fresh):
        return source

    weights = {name: array for name, array in source.items() if head_of(name) in (None, "q")}
    source_units = weights.pop(_UNITS, None)
    source_choice = weights.pop(_CHOICE, None)
    offset = 0
    spread = 1
    if head.units is not None:
        weights[_UNITS] = fresh[_UNITS] if source_units is None else source_units
    elif source_units is not None:  # they have to go into the output layers
        _, offset, spread = source_units
    if _CHOICE in fresh:
        weights[_CHOICE] = fresh[_CHOICE]

    for name in weights.keys() & {f"heads/q/{name}" for name in head.output_names}:
        array = weights[name]
        if source_choice is not None:
            width = fresh[name].shape[-1] // head.policies
            array = array[..., int(source_choice) * width : (int(source_choice) + 1) * width]
        weights[name] = np.tile(array * spread, head.policies)
        if name == f"heads/q/{head.shared_bias_name}":
            weights[name] += offset

    # Another head, such as a model of the behaviour policy, is taken over if both have it, and else starts afresh.
    for name in fresh:
        if head_of(name) not in (None, "q"):
            weights[name] = source.get(name, fresh[name])
    return weights


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in weights.items()}
