"""Widens a trained policy's weights for a task with further categories, or with further or reordered actions.

What is new gets zeros, so the network at first computes for the old inputs and actions what it did before.
"""

import re

import numpy as np

from hvd_rl.networks.weights import Weights
from hvd_rl.specs.spaces import ObservationSpec, TaskSpec

_FLAG_SCALE = 2.0  # standardises a new category as if half of the rows had it
# The layers of a stream that has outputs for each action.
_LAYER = re.compile(r"(?P<stream>heads/(q|q/first|q/second|policy|step))/dense_(?P<number>\d+)/\w+")


def grown_weights(weights: Weights, trained: TaskSpec, task: TaskSpec, fresh: Weights, atoms: int) -> Weights:
    """Returns the weights of a policy for `trained`, in the shapes for `task`.

    `fresh` are those of the new network, and `atoms` is the number of a Q head's outputs for one action.
    """
    grown = dict(weights)
    places = _places_of_new_elements(trained.observation, task.observation)
    for name, array in weights.items():
        lacks_rows = name in fresh and array.ndim and len(fresh[name]) == len(array) + len(places)
        if places and lacks_rows and ("standardize" in name or "kernel" in name):
            grown[name] = np.insert(array, places, _FLAG_SCALE if name.endswith("/scale") else 0, axis=0)

    old_names = trained.action.names
    by_label = bool(trained.action.labels) == bool(task.action.labels)
    if not task.action.discrete or not by_label or old_names == task.action.names:
        return grown
    # Index -1 stands for a new action.
    sources = np.array([old_names.index(name) if name in old_names else -1 for name in task.action.names])
    for name, stream in _output_layers(weights).items():
        if stream == "heads/step":
            grown[name] = _step_model_outputs(grown[name], sources, len(old_names))
        else:
            grown[name] = _by_action(
                grown[name], sources, len(old_names), atoms if stream == "heads/q" else 1
            )
    return grown


def _places_of_new_elements(trained: ObservationSpec, spec: ObservationSpec) -> list[int]:
    """Returns, for each new category, the element of the trained vector before which it goes."""
    if len(trained.features) != len(spec.features):
        return []
    ends = np.cumsum([feature.width for feature in trained.features], dtype=int)
    added = [new.width - old.width for old, new in zip(trained.features, spec.features, strict=True)]
    return ends.repeat(added).tolist()


def _output_layers(weights: Weights) -> dict[str, str]:
    """Returns the names of the weights in each stream's last layer, with their stream."""
    matches = [match for name in weights if (match := _LAYER.fullmatch(name))]
    return {
        match[0]: match["stream"]
        for match in matches
        if f"{match['stream']}/dense_{int(match['number']) + 1}/kernel" not in weights
    }


def _by_action(array: np.ndarray, sources: np.ndarray, old_count: int, atoms: int = 1) -> np.ndarray:
    """The last axis is made of blocks, each of which has `atoms` outputs for each action in turn."""
    blocks = array.reshape(*array.shape[:-1], -1, old_count, atoms)
    return (blocks[..., sources, :] * (sources >= 0)[:, None]).reshape(*array.shape[:-1], -1)


def _step_model_outputs(array: np.ndarray, sources: np.ndarray, old_count: int) -> np.ndarray:
    """See `StepModelHead.predict` for their order."""
    end = 2 + 3 * old_count
    of_state, by_action, final_of_state, final_by_action = np.split(array, [2, end, end + 1], axis=-1)
    parts = [of_state, _by_action(by_action, sources, old_count)]
    if final_by_action.size:
        parts += [final_of_state, _by_action(final_by_action, sources, old_count)]
    return np.concatenate(parts, axis=-1)
