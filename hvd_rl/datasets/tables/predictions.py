"""Takes what `hvd-rl predict` added out of a table that has since become a log."""

import re
from collections.abc import Set
from dataclasses import replace

from hvd_rl.datasets.tables.column_names import name_key
from hvd_rl.datasets.tables.table import Table, as_text

_ACTION = re.compile(r"action(_.+|\[\d+\])?")


def without_predictions(table: Table, action_keys: Set[str], wanted_keys: Set[str]) -> Table:
    """Drops the Q-values, and `action` where it stands beside the log's own name for that.

    Both would pass for features. Columns whose `name_key` is among the `wanted_keys` stay.
    """
    columns = dict(zip(table.names, table.columns, strict=True))
    added = []
    if "action" in columns and any(name.startswith("q_") for name in columns):
        taken = set(as_text(columns["action"]).unique().to_pylist()) - {""}
        if all(f"q_{action}" in columns for action in taken):
            after_action = table.names[table.names.index("action") :]
            added = [name for name in after_action if name.startswith("q_")]
    own_names = [name for name in columns if name_key(name) in action_keys and not _ACTION.fullmatch(name)]
    for name in filter(_ACTION.fullmatch, columns):
        is_copy = any(as_text(columns[name]).equals(as_text(columns[own])) for own in own_names)
        # Where staff overrode some decisions, the log's own column says what was done.
        if is_copy or (added and name == "action" and table.names[table.names.index(name) + 1] in own_names):
            added.append(name)
    kept = [
        index for index, name in enumerate(table.names) if name not in added or name_key(name) in wanted_keys
    ]
    if len(kept) == len(table.names):
        return table
    return replace(table, names=[table.names[i] for i in kept], columns=[table.columns[i] for i in kept])
