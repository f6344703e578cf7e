"""Takes what `hvd-rl predict` added out of a table that has since become a log."""

import re
from collections.abc import Set
from dataclasses import replace

import pyarrow.compute as pc

from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Table, as_text

_ACTION = re.compile(r"action(_.+|\[\d+\])?")
_Q_OF_ELEMENT = re.compile(r"q_.+=.+")  # of an action that has several, such as `q_mode=2`
FORMULA_SIGNS = "=+-@\uff1d\uff0b\uff0d\uff20"
_GUARD = f"^'([{re.escape(FORMULA_SIGNS)}])"


def without_formula_guards(table: Table) -> Table:
    """Takes off the apostrophe that keeps a spreadsheet from running a text as a formula."""
    return replace(
        table,
        names=[re.sub(_GUARD, r"\1", name) for name in table.names],
        columns=[pc.replace_substring_regex(column, _GUARD, r"\1") for column in table.columns],
    )


def without_predictions(table: Table, action_keys: Set[str], wanted_keys: Set[str]) -> Table:
    """Drops the Q-values, and `action` where it stands beside the log's own name for that.

    Both would pass for features. Columns whose `name_key` is among the `wanted_keys` stay.
    """
    columns = dict(zip(table.names, table.columns, strict=True))
    added = []
    for name in columns:
        if (name == "action" or name_key(name) in action_keys) and any(
            other.startswith("q_") for other in columns
        ):
            # An action may have been brought in since, and then has no such column.
            taken = set(as_text(columns[name]).unique().to_pylist()) - {""}
            if 2 * sum(f"q_{action}" in columns for action in taken) >= max(1, len(taken)):
                added += [other for other in table.names[table.names.index(name) :] if other.startswith("q_")]
    if any(map(_ACTION.fullmatch, columns)):
        added += filter(_Q_OF_ELEMENT.fullmatch, columns)
    own_names = [name for name in columns if name_key(name) in action_keys and not _ACTION.fullmatch(name)]
    for name in filter(_ACTION.fullmatch, columns):
        is_copy = any(as_text(columns[name]).equals(as_text(columns[own])) for own in own_names)
        # Where staff overrode some decisions, the log's own column says what was done.
        if is_copy or (
            added and name == "action" and set(table.names[table.names.index(name) :][:2]) & {*own_names}
        ):
            added.append(name)
    kept = [
        index for index, name in enumerate(table.names) if name not in added or name_key(name) in wanted_keys
    ]
    if len(kept) == len(table.names):
        return table
    return replace(table, names=[table.names[i] for i in kept], columns=[table.columns[i] for i in kept])
