"""What a log held in each numeric feature. A policy keeps it, to tell rows that are in other units."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import Config
from hvd_rl.datasets.tables.features import first_elements
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.spaces import Feature, ObservationSpec


class FeatureRange(NamedTuple):
    """One feature's values in the log. A size is an absolute value other than 0; it is 0 where none is known."""

    lowest: float
    highest: float
    least_size: float = 0.0
    small_size: float = 0.0  # a tenth of the sizes are below it
    median_size: float = 0.0


def named_elements(spec: ObservationSpec) -> tuple[Feature, ...]:
    """Returns a table's features, or one for each element of a plain vector. Other observations have none."""
    field, *other_fields = spec.fields
    is_vector = not other_fields and not field.path and len(field.shape) == 1 and "float" in field.dtype
    if spec.features or not is_vector:
        return spec.features
    return tuple(Feature(f"observation[{index}]") for index in range(field.shape[0]))


def ranges_to_keep(
    config: Config, spec: ObservationSpec, buffer: ReplayBuffer, ranks: Ranks
) -> dict[str, list[float]]:
    """Returns the ranges for a job's policy. One that has an env is meant for all the states of that env."""
    has_only_its_log = not config.online and (bool(spec.features) or not config.env.given)
    return measure_ranges(named_elements(spec), buffer, ranks) if has_only_its_log else {}


def measure_ranges(features: Sequence[Feature], buffer: ReplayBuffer, ranks: Ranks) -> dict[str, list[float]]:
    """Returns each numeric feature's `FeatureRange` in an offline job's buffers. All ranks call this together."""
    if not features:
        return {}
    observed_slots = buffer.usable_slots() - 1
    vectors = buffer.arrays["observation"].reshape(len(buffer.arrays["kind"]), -1)
    of_shard = {}
    for feature, element in zip(features, first_elements(features), strict=True):
        if feature.categories:
            continue
        values = vectors[observed_slots, element]
        values = values[~np.isnan(values)]
        if len(values):
            of_shard[feature.name] = _range_of(values)
    shards = ranks.gather(of_shard)
    return {
        feature.name: list(_joined([shard[feature.name] for shard in shards if feature.name in shard]))
        for feature in features
        if any(feature.name in shard for shard in shards)
    }


def _range_of(values: np.ndarray) -> FeatureRange:
    sizes = np.abs(values[values != 0])
    quantiles = np.quantile(sizes, [0, 0.1, 0.5], method="lower").tolist() if len(sizes) else []
    return FeatureRange(float(values.min()), float(values.max()), *quantiles)


def _joined(of_shards: list[Sequence[float]]) -> FeatureRange:
    """Returns one range for all shards. Its quantiles are the medians of theirs, which is close enough."""
    ranges = [FeatureRange(*numbers) for numbers in of_shards]
    with_sizes = [shard for shard in ranges if shard.median_size] or ranges
    return FeatureRange(
        lowest=min(shard.lowest for shard in ranges),
        highest=max(shard.highest for shard in ranges),
        least_size=min(shard.least_size for shard in with_sizes),
        small_size=float(np.median([shard.small_size for shard in with_sizes])),
        median_size=float(np.median([shard.median_size for shard in with_sizes])),
    )


def stored_ranges(numbers: Mapping[str, Sequence[float]]) -> dict[str, FeatureRange]:
    """Returns the ranges that a policy's file holds."""
    return {name: FeatureRange(*range_numbers) for name, range_numbers in numbers.items()}


def ranges_from_moments(
    features: Sequence[Feature], means: np.ndarray, deviations: np.ndarray
) -> dict[str, FeatureRange]:
    """Returns the ranges of uniform features with these moments, [width], for a policy that knows no more."""
    ranges = {}
    for feature, element in zip(features, first_elements(features), strict=True):
        if feature.categories:
            continue
        mean = float(means[element])
        reach = float(np.sqrt(3) * deviations[element])
        is_flag = 0 < mean < 1 and np.isclose(deviations[element] ** 2, mean * (1 - mean), rtol=0.05)
        ranges[feature.name] = FeatureRange(0, 1) if is_flag else FeatureRange(mean - reach, mean + reach)
    return ranges
