"""Sums up what a dataset holds, for `hvd-rl inspect`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.spaces.action_range import stray_warning
from hvd_rl.datasets.tables.action_parts import element_names
from hvd_rl.specs.episodes import EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec


class _Totals:
    """The figures of all blocks that have been read."""

    def __init__(self, *, has_elements: bool) -> None:
        self._has_elements = has_elements  # the actions are not Discrete
        # These three get an array for each block, with an element for each piece of an episode.
        self._ids: list[np.ndarray] = []
        self._lengths: list[np.ndarray] = []
        self._returns: list[np.ndarray] = []
        self.action_counts: Counter[int] = Counter()
        self.flat_actions: list[np.ndarray] = []
        self.all_have_propensities = True
        self.terminated = 0
        self.truncated = 0
        self.lowest_reward = np.inf
        self.highest_reward = -np.inf

    def add(self, block: EpisodeBlock) -> None:
        steps = block.transition_steps
        lengths = block.lengths - block.leads
        rewards = block.rewards[steps]
        self._ids.append(block.ids)
        self._lengths.append(lengths)
        self._returns.append(np.add.reduceat(rewards.astype(float), lengths.cumsum() - lengths))
        if self._has_elements:
            self.flat_actions.append(block.actions[steps].reshape(len(rewards), -1))
        else:
            self.action_counts.update(block.actions[steps].tolist())
        self.all_have_propensities &= block.propensities is not None
        self.terminated += int(block.terminated.sum())
        self.truncated += int(block.truncated.sum())
        self.lowest_reward = min(self.lowest_reward, float(rewards.min()))
        self.highest_reward = max(self.highest_reward, float(rewards.max()))

    def lengths_and_returns(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns both for each episode. The pieces of an episode with holes share an id, and count as one."""
        numbers: dict[int | str, int] = {}
        episode = np.array(
            [numbers.setdefault(name, len(numbers)) for name in np.concatenate(self._ids).tolist()]
        )
        lengths = np.bincount(episode, np.concatenate(self._lengths)).astype(int)
        return lengths, np.bincount(episode, np.concatenate(self._returns))


def summarize(dataset: Dataset, blocks: Iterable[EpisodeBlock]) -> dict[str, Any]:
    """Reads the dataset's `blocks`, and returns what `hvd-rl inspect --json` prints."""
    stated = dataset.action_spec
    has_elements = bool(stated and not stated.discrete)
    totals = _Totals(has_elements=has_elements)
    for block in blocks:
        totals.add(block)
    lengths, returns = totals.lengths_and_returns()

    discrete = None if has_elements else stated
    if totals.action_counts and not discrete:
        stray = stray_warning(dataset.name, totals.action_counts)
        if stray and stray not in dataset.warnings:
            dataset.warnings.append(stray)

    spec = dataset.observation_spec
    return {
        "format": dataset.format,
        "episodes": len(lengths),
        "transitions": int(lengths.sum()),
        "terminated": totals.terminated,
        "truncated": totals.truncated,
        "unfinished": len(lengths) - totals.terminated - totals.truncated,
        "episode_length": _spread(lengths),
        "return": _spread(returns),
        "reward": {"min": totals.lowest_reward, "max": totals.highest_reward, "sum": float(returns.sum())},
        "action_count": discrete.count if discrete else None,
        "action_counts": _counts_by_name(totals.action_counts, discrete),
        "continuous_actions": _box(dataset, np.concatenate(totals.flat_actions))
        if dataset.continuous
        else None,
        "action_elements": _elements(stated, np.concatenate(totals.flat_actions))
        if stated and (stated.parts or stated.counts)
        else None,
        "propensities": totals.all_have_propensities,
        "observation": {
            field.name: {"shape": list(field.shape), "dtype": field.dtype} for field in spec.fields
        },
        "features": [
            {"name": feature.name, "categories": list(feature.categories)} for feature in spec.features
        ],
        "frame_stack": dataset.frame_stack,
        "masked": dataset.masked or dataset.mask_field is not None,
        "missing": dict(dataset.missing),
        "dropped": dict(dataset.dropped),
        "warnings": list(dataset.warnings),
        "fingerprint": dataset.fingerprint,
        "schemas": [schema.to_json() for schema in dataset.schemas],
    }


def _counts_by_name(counts: Counter[int], stated: ActionSpec | None) -> dict[str, int]:
    """Returns how often each action was taken, including the `stated` ones that never were."""
    if stated is None:
        return {str(action): counts[action] for action in sorted(counts)}
    actions = stated.numbers or range(stated.start, stated.start + stated.count)
    return {stated.labels[action] if stated.labels else str(action): counts[action] for action in actions}


def _elements(spec: ActionSpec, actions: np.ndarray) -> dict[str, dict[str, Any]]:
    """Returns, by each element's name, how often each choice was taken or the figures of a quantity."""
    names = element_names(spec) if spec.parts else map(str, range(spec.elements))
    figures: dict[str, dict[str, Any]] = {}
    for name, element, values in zip(names, spec.element_specs, actions.T, strict=True):
        if element.discrete:
            figures[name] = {"counts": _counts_by_name(Counter(values.astype(int).tolist()), element)}
        else:
            figures[name] = _spread(values.astype(float))
    return figures


def _box(dataset: Dataset, actions: np.ndarray) -> dict[str, Any]:
    """Returns the figures of continuous actions. A bound is None where the dataset states none."""
    stated = dataset.action_spec
    assert stated is not None
    return {
        "shape": list(stated.shape),
        "low": [bound if np.isfinite(bound) else None for bound in stated.low],
        "high": [bound if np.isfinite(bound) else None for bound in stated.high],
        "normalized": dataset.actions_normalized,
        "elements": [_spread(element.astype(float)) for element in actions.T],
    }


def _spread(array: np.ndarray) -> dict[str, float]:
    return {
        "mean": float(array.mean()),
        "std": float(array.std()),
        "min": array.min().item(),
        "median": float(np.median(array)),
        "max": array.max().item(),
    }
