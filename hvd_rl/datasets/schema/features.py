"""Decides what a table's features are: numbers or categories, which may be missing, and which are no features."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.episodes.steps import differing
from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.chance import is_no_coincidence
from hvd_rl.datasets.schema.clues.precision import lost_in_float32
from hvd_rl.datasets.schema.columns import expand
from hvd_rl.datasets.schema.evidence import Basis, Evidence, Role
from hvd_rl.datasets.schema.fitting import advice_for_leak
from hvd_rl.datasets.schema.order import RowOrder
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.tables.categories import composed, merge_spellings
from hvd_rl.datasets.tables.cells import FALSE, MISSING, TRUE, numbers
from hvd_rl.datasets.tables.features import feature_values, note_missing, require_memory_for_vectors
from hvd_rl.datasets.tables.table import Sheets
from hvd_rl.datasets.tables.times import looks_like_time
from hvd_rl.datasets.tables.units import unit_of
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import Feature

_MOST_CATEGORIES = 1000
_FEW_CATEGORIES = 50  # Beyond this, text that hardly repeats is a name or a remark.
_NO_CATEGORY = MISSING - {"none", "-", "?"}
_LEAVE_OUT = "it out with dataset.columns.ignore, or list it in dataset.columns.categorical."


@dataclass(frozen=True)
class Observations:
    """The features of a table, and which of its rows hold nothing else."""

    features: list[Feature]
    final: np.ndarray  # for each row in order, whether it is only its episode's final observation


def infer_observations(
    sheets: Sheets,
    roles: Roles,
    order: RowOrder,
    idle: np.ndarray,
    policy_features: list[Feature],
    trusted: Collection[str],
    settings: ReadingSettings,
    notes: Notes,
) -> Observations:
    """Returns the features, which are a trained policy's if there are any. Blank columns lose that role."""
    features_are_chosen = bool(policy_features) or settings.columns.features is not None
    if not features_are_chosen:
        _leave_out_blank_columns(sheets, roles, notes)
        _leave_out_date_partitions(sheets, roles, settings)
    features = policy_features or _describe_features(sheets, roles, settings, notes)
    require_memory_for_vectors(sheets, features)
    missing = _missing_values(sheets, features, order, notes)

    idle = idle[order.rows]
    idle_last = idle & order.last
    if not features_are_chosen:
        kept = ~_leave_out_step_columns(roles, missing, idle, idle_last, trusted)
        if not kept.all():
            features = list(compress(features, kept))
            missing = missing[:, kept]
    _check_blanks_in_final_rows(sheets, roles, order, missing, idle_last, trusted, notes)
    if settings.strict and not policy_features:
        _check_precision(sheets, features, notes)

    final = idle_last.copy()
    if settings.drop_incomplete_rows:
        final[idle_last] = ~missing[idle_last].any(axis=1)
        return Observations(features, final)
    final[idle_last] = ~missing[idle_last].all(axis=1)
    if not policy_features:
        features = [
            replace(feature, nullable=bool(is_missing.any()))
            for feature, is_missing in zip(features, missing.T, strict=True)
        ]
    note_missing(sheets.first.file, missing, features, notes)
    return Observations(features, final)


def leave_out_info(roles: Roles, trusted: Collection[str]) -> None:
    """Leaves out the keys of Gym's `info`, which describe what a step led to, unless they have successors."""
    info = [name for name in roles.features if re.match(r"infos?\.", name, re.IGNORECASE)]
    unpaired = [name for name in info if name not in roles.successors and name not in trusted]
    roles.leave_out(Role.FEATURE, unpaired, Evidence(Basis.USUAL_NAME, "info"))


def require_complete_successors(
    sheets: Sheets, roles: Roles, features: list[Feature], order: RowOrder, notes: Notes
) -> None:
    """Raises `Unreadable` if some features have successor columns, and one that changes has none."""
    successors = roles.successors
    paired = [feature for feature in features if feature.name in successors]
    unpaired = [feature for feature in features if feature.name not in successors]
    if not unpaired:
        for feature in paired:  # Reading them reports their faulty cells.
            feature_values(sheets, feature, successors[feature.name], notes)
        return

    def in_order(feature: Feature, name: str) -> np.ndarray:
        return feature_values(sheets, feature, name, notes).astype(np.float32)[order.rows]

    within_episode = ~order.last[:-1]
    for feature in paired:
        after = in_order(feature, successors[feature.name])
        if Role.EPISODE not in roles:  # Then a successor that the next row does not repeat shows a reset.
            within_episode &= ~differing(after[:-1], in_order(feature, feature.name)[1:])
    for feature in unpaired:
        changes = np.abs(np.diff(in_order(feature, feature.name))) > 0
        if changes[within_episode].any():
            raise Unreadable(
                f"has `{next(iter(successors.values()))}`, but no such column for `{feature.name}`, which "
                "changes within an episode. Add it, name its role under dataset.columns, or leave one out with "
                "dataset.columns.ignore."
            )


def _check_precision(sheets: Sheets, features: list[Feature], notes: Notes) -> None:
    for feature in features:
        name = feature.name
        if not feature.categories and (
            problem := lost_in_float32(feature_values(sheets, feature, name, notes))
        ):
            notes.doubt(
                f"{sheets.first.file}: `{name}` {problem}, or leave it out with dataset.columns.ignore=[{name}]."
            )


def _value_count(sheets: Sheets, name: str) -> int:
    values, is_text = numbers(sheets, name)
    return int(np.count_nonzero(is_text | ~np.isnan(values)))


def _leave_out_blank_columns(sheets: Sheets, roles: Roles, notes: Notes) -> None:
    """Leaves out columns without values, and the stray key of one record, unless nothing else would be left."""
    fewest = 2 if len(sheets) > 3 else 1
    blank = [name for name in roles.features if _value_count(sheets, name) < fewest]
    if not blank or blank == roles.features:
        return
    notes.warn(f"{sheets.first.file}: left out, as having a value in one row or none: {listing(blank)}.")
    roles.leave_out(Role.FEATURE, blank, Evidence(Basis.VALUES, "it has a value in one row or none"))
    for name in blank:
        roles.unpair(name, Evidence(Basis.VALUES, f"it is the successor of `{name}`, which is blank"))


def _leave_out_date_partitions(sheets: Sheets, roles: Roles, settings: ReadingSettings) -> None:
    """Leaves out a partition such as `dt=2024-05-01/`, where another column already orders the rows."""
    if not roles.has_any(Role.TIME, Role.STEP):
        return
    listed = expand(sheets.first, settings.columns.categorical, "categorical")
    partitions = [name for name in sheets.first.partitions if name in roles.features and name not in listed]
    dates = [name for name in partitions if all(map(looks_like_time, sheets.distinct(name)[0]))]
    roles.leave_out(Role.FEATURE, dates, Evidence(Basis.VALUES, "it is a partition by date"))


def _describe_features(
    sheets: Sheets, roles: Roles, settings: ReadingSettings, notes: Notes
) -> list[Feature]:
    listed = expand(sheets.first, settings.columns.categorical, "categorical")
    successors = roles.successors
    features = []
    for name in roles.features:
        if name in listed:
            categories = tuple(_texts(sheets, name, successors.get(name)))
        elif unit := unit_of(sheets, name):
            features.append(Feature(name, unit=unit))
            continue
        elif _holds_numbers(sheets, name):
            categories = ()
        else:
            _require_plausible_categories(sheets, name, roles.column(Role.TIME))
            categories = categories_in(sheets, name, successors.get(name), notes)
        features.append(Feature(name, categories))
    return features


def _holds_numbers(sheets: Sheets, name: str) -> bool:
    """Returns whether a column is numeric. A few words among numbers are mistakes, which are reported later."""
    if not _value_count(sheets, name):
        raise InputError(f"{sheets.first.file}: `{name}` has no values. Take it out of the features.")
    values, is_text = numbers(sheets, name)
    if not is_text.any():
        return True
    is_numeric = ~np.isnan(values) & ~sheets.among(name, TRUE | FALSE)
    return bool(2 * is_numeric.sum() >= is_text.sum()) and not _holds_codes(sheets, name, is_text)


def _holds_codes(sheets: Sheets, name: str, is_text: np.ndarray) -> bool:
    """Returns whether the cells are like 0012, 0450 and A310: some have leading zeros, and many have letters."""
    if is_text.sum() < max(3, len(sheets) / 20):
        return False
    cells = [cell for cell in sheets.distinct(name)[0] if cell.casefold() not in MISSING]
    are_codes = all(re.fullmatch(r"(?=.*\d)\w[\w-]*", cell) for cell in cells)
    return are_codes and any(re.fullmatch(r"0\d+", cell) for cell in cells)


def _require_plausible_categories(sheets: Sheets, name: str, time_column: str | None) -> None:
    """Raises `InputError` for text that is no category: dates, names, or numbers with something attached."""
    cells, cell_of_row = sheets.distinct(name)
    row = numbers(sheets, name).is_text.argmax()
    if looks_like_time(cells[cell_of_row[row]]):
        advice = f"If it says when each row happened, set dataset.columns.time={name}."
        if time_column:
            advice = f"If it, and not `{time_column}`, orders the rows, set dataset.columns.time={name}."
        raise sheets.error(
            row, name, f", a date or time, which is no feature. {advice} Otherwise leave {_LEAVE_OUT}"
        )
    if len(cells) > _MOST_CATEGORIES or len(cells) > max(_FEW_CATEGORIES, len(sheets) // 2):
        raise sheets.error(row, name, f", one of {len(cells):,} different texts. Leave {_LEAVE_OUT}")
    if all(re.match(r"[-+]?\d+[.,]\d", cell) for cell in cells if cell.casefold() not in MISSING):
        raise sheets.error(row, name, f", which is not a plain number. Leave {_LEAVE_OUT}")


def _texts(sheets: Sheets, name: str, successor: str | None) -> list[str]:
    """Returns the different texts in a column and in its successor, sorted."""
    cells, _ = sheets.distinct(name)
    if successor:
        successor_cells, _ = sheets.distinct(successor)
        cells += successor_cells
    return sorted(set(map(composed, cells)) - {""})


def categories_in(sheets: Sheets, name: str, successor: str | None, notes: Notes) -> tuple[str, ...]:
    """Returns a column's texts without those that stand for a missing value."""
    cells, _ = sheets.distinct(name)
    texts = _texts(sheets, name, successor)
    # Beside empty cells, or among codes such as EU, NA is no way to write a missing value, but North America.
    are_codes = all(text.isupper() for text in texts if text.casefold() not in _NO_CATEGORY)
    missing_words = _NO_CATEGORY - {"na"} if "" in cells or are_codes else _NO_CATEGORY
    if "NA" in cells and "na" in missing_words:
        notes.warn(
            f"{sheets.first.file}: in `{name}`, 'NA' is read as a missing value. If it is a category, "
            "list the column in dataset.columns.categorical."
        )
    return merge_spellings(
        sheets, name, [text for text in texts if text.casefold() not in missing_words], notes
    )


def _missing_values(sheets: Sheets, features: list[Feature], order: RowOrder, notes: Notes) -> np.ndarray:
    """Returns which values the rows lack, as bool [rows in order, features]."""
    missing = np.zeros((len(features), len(sheets)), bool)
    for index, feature in enumerate(features):
        is_missing = np.isnan(feature_values(sheets, feature, feature.name, notes))
        if is_missing.any():
            missing[index] = is_missing[order.rows]
    return missing.T


def _leave_out_step_columns(
    roles: Roles, missing: np.ndarray, idle: np.ndarray, idle_last: np.ndarray, trusted: Collection[str]
) -> np.ndarray:
    """Leaves out the features that every step has and every final observation lacks, and returns which they are.

    Such a column is about the step, as the reward is.
    """
    none = np.zeros(missing.shape[1], bool)
    if idle_last.sum() < 2:
        return none
    successors = roles.successors
    about_step = missing[idle_last].all(axis=0) & ~missing[~idle].any(axis=0)
    about_step &= [name not in successors and name not in trusted for name in roles.features]
    if about_step.all() or not about_step.any():
        return none
    names = list(compress(roles.features, about_step))
    roles.leave_out(Role.FEATURE, names, Evidence(Basis.VALUES, "it is empty in every final observation"))
    return about_step


def _check_blanks_in_final_rows(
    sheets: Sheets,
    roles: Roles,
    order: RowOrder,
    missing: np.ndarray,
    idle_last: np.ndarray,
    trusted: Collection[str],
    notes: Notes,
) -> None:
    """Doubts a feature that every final observation lacks and most steps have, since it may be about the step."""
    if not idle_last.any():
        return
    final_rows = np.flatnonzero(idle_last)
    final_rows = final_rows[~missing[final_rows].all(axis=1)]
    if not len(final_rows):
        return
    shares = missing[~idle_last].mean(axis=0)
    for name, lacking, share in zip(roles.features, missing[final_rows].T, shares.tolist(), strict=True):
        if name in trusted or name in roles.successors:
            continue
        if lacking.all() and is_no_coincidence(share, len(final_rows)):
            problem = ", as in every final observation, so it may describe the step, as the reward does. "
            advice = advice_for_leak(name, roles.is_set_by_user(Role.FEATURE))
            notes.doubt(str(sheets.error(order.rows[final_rows[0]], name, problem + advice)))
