"""Divides a log's episodes among training, validation and a verdict.

Each episode has a *place* in [0, 1), which is the same at any rank count. Training takes the lowest places and the
verdict the highest. In a log with dates the latest episodes have the highest, so a policy is judged on its future.
"""

from typing import NamedTuple

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.replay.offline_data import OfflineData
from hvd_rl.specs.rows import NO_STEP

MIN_VERDICT_EPISODES = 10
# The latest episodes are not held out if training would keep less than this share of an action or a category
# that has at least so many steps.
_MIN_SHARE_KEPT = 0.25
_MIN_STEPS = 20
_ABOVE_ALL = 2.0  # a place is below 1, but may have been rounded up to it


class Holdout(NamedTuple):
    places: np.ndarray  # of the episode of each row in this rank's shard
    validation_start: float = _ABOVE_ALL
    verdict_start: float = _ABOVE_ALL
    remark: str = ""  # on which episodes are held out, if the log has dates

    @property
    def training(self) -> np.ndarray:
        return self.places < self.validation_start

    @property
    def validation(self) -> np.ndarray:
        return ~self.training & (self.places < self.verdict_start)

    def seen(self, picks: bool) -> np.ndarray:
        """Returns which rows a policy depends on. Validation counts only if the run `picks` its policy by it."""
        return self.training | (self.validation & picks)


def hold_out(data: OfflineData, settings: DatasetSettings, ranks: Ranks) -> Holdout:
    """Returns the division. A part for which the log cannot spare enough episodes is empty. This is a collective."""
    arrays = data.shard.arrays
    evenly = _divided(arrays["quantile"], data, settings, ranks)
    table = data.dataset.table
    if not settings.hold_out_latest or table is None or table.lateness is None:
        return evenly
    by_date = _divided(table.lateness[arrays["table_row"]], data, settings, ranks)
    if by_date.validation_start == _ABOVE_ALL:
        return by_date
    if newcomer := _lost_to_training(data, by_date, ranks):
        return evenly._replace(
            remark=f"episodes are held out from all dates, since {newcomer} is new in the latest"
        )
    return by_date._replace(remark="the latest episodes are held out")


def _divided(places: np.ndarray, data: OfflineData, settings: DatasetSettings, ranks: Ranks) -> Holdout:
    step_places = places[data.shard.arrays["kind"] != NO_STEP]

    def has_steps(start: float, stop: float) -> bool:
        return any(ranks.gather(bool(((step_places >= start) & (step_places < stop)).any())))

    verdict_share = settings.verdict_fraction
    if data.episodes * verdict_share < MIN_VERDICT_EPISODES:
        verdict_share = 0
    verdict_start = 1 - verdict_share if verdict_share else _ABOVE_ALL
    validation_start = 1 - verdict_share - settings.validation_fraction
    if data.episodes * settings.validation_fraction < 1 or not has_steps(validation_start, verdict_start):
        validation_start = verdict_start
    if not has_steps(0, validation_start):
        return Holdout(places)
    return Holdout(places, validation_start, verdict_start)


def _lost_to_training(data: OfflineData, holdout: Holdout, ranks: Ranks) -> str:
    """Returns an action or a category that lies almost wholly in the held-out episodes, or an empty text."""
    arrays = data.shard.arrays
    steps = np.flatnonzero(arrays["kind"])
    vectors = arrays["observation"]
    if vectors.ndim == 1:  # a table's only feature, which an env has as a single number
        vectors = vectors[:, None]
    action = data.task.action
    features = data.task.observation.features
    names = [f"the action {name}" for name in action.names] if action.discrete else []
    names += [f"`{name}`" for feature in features if feature.categories for name in feature.element_names]
    is_category = np.array([bool(feature.categories) for feature in features]).repeat(
        [f.width for f in features]
    )

    def counts(chosen: np.ndarray) -> np.ndarray:
        """Returns how many of the job's steps have each of the names."""
        by_action: np.ndarray = np.zeros(0)
        if action.discrete:
            by_action = np.bincount(action.stored_values(arrays["action"][chosen]), minlength=action.count)
        by_category = np.sum(vectors[:, is_category][chosen - 1] == 1, axis=0)
        return np.sum(ranks.gather([*map(int, by_action), *map(int, by_category)]), axis=0)

    in_all = counts(steps)
    is_lost = (counts(steps[holdout.training[steps]]) < _MIN_SHARE_KEPT * in_all) & (in_all >= _MIN_STEPS)
    return names[is_lost.argmax()] if is_lost.any() else ""
