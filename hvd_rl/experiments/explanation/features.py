"""Which features drive a policy's decisions, and its lift in the segments that they make."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hvd_rl.console import number_text
from hvd_rl.datasets.tables.cells import python_values
from hvd_rl.datasets.tables.features import first_elements
from hvd_rl.experiments.explanation.decisions import is_changed
from hvd_rl.networks.inference import BatchedInference
from hvd_rl.ope.log_evaluation import Judgement
from hvd_rl.ope.verdict import Lift, lift_of
from hvd_rl.specs.spaces import ObservationSpec

_SAMPLE_STEPS = 3000
_MAX_FEATURES = 200  # of a wider observation, each array counts as one
_MAX_SEGMENTED = 5
_MAX_SEGMENTS = 8
_FEW_VALUES = 5


class Input(NamedTuple):
    """A feature, as some elements of one of the observation's arrays."""

    name: str
    field: int
    elements: slice


class Segment(NamedTuple):
    name: str
    episodes: int
    changed: float  # the share of their decisions
    lift: Lift


def importances(judgement: Judgement) -> list[tuple[Input, float]]:
    """Returns the share of decisions that change when a feature is taken from another step, the greatest first."""
    network = judgement.network
    log = judgement.log
    spec = network.task.observation
    if network.frame_stack > 1 or any(field.image_sides for field in spec.fields):
        return []
    generator = np.random.default_rng(0)
    rows = generator.permutation(log.slots)[:_SAMPLE_STEPS] - 1
    arrays = log.data.shard.arrays
    leaves = [arrays[field.name][rows] for field in spec.fields]
    mask = np.ones((len(rows), network.task.action.count), bool)
    if "mask" in arrays:
        mask = arrays["mask"][rows][:, [log.action.names.index(name) for name in network.task.action.names]]

    changed = list(leaves)
    infer = BatchedInference(
        network,
        lambda observation, mask: {"action": network.act(observation, mask).action},
        lambda slots: [leaf[slots] for leaf in changed],
    )

    def decisions() -> np.ndarray:
        actions = infer(np.arange(len(rows))[:, None], mask)["action"]
        return actions if log.action.discrete else log.in_force.scaled(actions)

    usual = decisions()
    results = []
    for each in _inputs(spec):
        shuffled = leaves[each.field].reshape(len(rows), -1).copy()
        shuffled[:, each.elements] = shuffled[generator.permutation(len(rows)), each.elements]
        changed[:] = leaves
        changed[each.field] = shuffled.reshape(leaves[each.field].shape)
        other = decisions()
        differs = other != usual if log.action.discrete else is_changed(usual, other, discrete=False)
        results.append((each, float(differs.mean())))
    return sorted(results, key=lambda result: -result[1])


def _inputs(spec: ObservationSpec) -> Iterator[Input]:
    if spec.features:
        for feature, start in zip(spec.features, first_elements(spec.features).tolist(), strict=True):
            yield Input(feature.name, 0, slice(start, start + feature.width))
        return
    for number, field in enumerate(spec.fields):
        size = int(np.prod(field.shape))
        if 1 < size <= _MAX_FEATURES:
            yield from (
                Input(f"{field.name}[{index}]", number, slice(index, index + 1)) for index in range(size)
            )
        else:
            yield Input(field.name, number, slice(0, size))


def segments(judgement: Judgement, inputs: list[Input]) -> dict[str, list[Segment]]:
    """Returns the lift by each feature's value where an episode begins, for the first features that vary there."""
    judge = judgement.judge
    log = judgement.log
    if judge is None or judgement.lift is None:
        return {}
    steps = judge.steps
    before = log.in_force.action if judgement.baseline_policy is None else judgement.baseline_policy
    changes = steps.episode_sums(is_changed(before, judgement.policy, discrete=steps.discrete)[log.is_unseen])
    by_feature: dict[str, list[Segment]] = {}
    for each in inputs:
        rows = []
        for name, episodes in _groups(_start_values(judgement, each)):
            if lift := judge.of_group(judgement.lift, episodes):
                changed = changes[episodes].sum() / steps.lengths[episodes].sum()
                rows.append(Segment(name, len(lift.scores), float(changed), lift_of(lift)))
        if len(rows) > 1:
            by_feature[each.name] = rows
        if len(by_feature) == _MAX_SEGMENTED:
            break
    return by_feature


def _start_values(judgement: Judgement, each: Input) -> np.ndarray:
    """Returns numbers, or texts as the table has them."""
    log = judgement.log
    arrays = log.data.shard.arrays
    spec = judgement.network.task.observation
    values = arrays[spec.fields[each.field].name][log.start_slots - 1].reshape(len(log.start_slots), -1)[
        :, each.elements
    ]
    feature = next((feature for feature in spec.features if feature.name == each.name), None)
    if feature and feature.categories:
        return np.where(np.isnan(values[:, 0]), "missing", np.array(feature.categories)[values.argmax(1)])
    if feature and log.cells and np.isin(values, (0, 1)).all():  # as yes and no may stand for
        return python_values(log.cells.sheets, each.name)[arrays["table_row"][log.start_slots]].astype(str)
    return values[:, 0].astype(float) if values.shape[1] == 1 else np.zeros(len(values))


def _groups(values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the commonest texts, or each of a few numbers, or else about a quarter of the numbers at a time."""
    if values.dtype.kind == "U":
        texts, counts = np.unique(values, return_counts=True)
        for text in sorted(texts[np.argsort(-counts, kind="stable")[:_MAX_SEGMENTS]].tolist()):
            yield text, values == text
        return
    known = values[~np.isnan(values)]
    edges = np.unique(known)
    if len(edges) > _FEW_VALUES:
        edges = np.unique(np.quantile(known, [0, 0.25, 0.5, 0.75], method="lower"))
    for low, high in zip(edges, [*edges[1:], np.inf], strict=False):
        inside = (values >= low) & (values < high)
        ends = dict.fromkeys(number_text(end, 4) for end in (low, values[inside].max()))
        yield " to ".join(ends), inside
    yield "missing", np.isnan(values)
