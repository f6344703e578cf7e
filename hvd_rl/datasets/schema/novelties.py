"""The actions and categories of a table that a trained policy does not know yet."""

import enum
from dataclasses import replace

from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.features import categories_in
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.tables.actions import NO_ACTION
from hvd_rl.datasets.tables.categories import composed, indices_among, merge_spellings
from hvd_rl.datasets.tables.cells import is_plain_number
from hvd_rl.datasets.tables.features import spec_of
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.specs.spaces import TaskSpec


class Novelties(enum.Flag):
    """What a log may add to a trained policy's task."""

    NONE = 0
    ACTIONS = enum.auto()
    CATEGORIES = enum.auto()


def with_novelties(
    task: TaskSpec, sheets: Sheets, roles: Roles, allowed: Novelties, notes: Notes
) -> TaskSpec:
    """Returns the task with the table's new actions and categories after those that it has."""
    labels = task.action.labels
    if Novelties.ACTIONS in allowed and labels:
        name = roles[Role.ACTION]
        cells = sorted(
            {composed(cell) for cell in sheets.distinct(name)[0] if cell.casefold() not in NO_ACTION}
        )
        # A number may be a label in another spelling.
        new = [cell for cell in _unknown(cells, labels) if not is_plain_number(cell)]
        labels += merge_spellings(sheets, name, new, notes) if new else ()
        task = replace(task, action=replace(task.action, count=len(labels), labels=labels))
    if Novelties.CATEGORIES in allowed and task.observation.features:
        features = []
        for feature in task.observation.features:
            if feature.categories and sheets.first.has(feature.name):
                new = _unknown(list(categories_in(sheets, feature.name, None, notes)), feature.categories)
                feature = replace(feature, categories=(*feature.categories, *new))
            features.append(feature)
        task = replace(task, observation=spec_of(features))
    return task


def _unknown(texts: list[str], known: tuple[str, ...]) -> list[str]:
    return [text for text, index in zip(texts, indices_among(texts, known), strict=True) if index < 0]
