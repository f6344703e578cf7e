"""Answers the questions that only all logs of a dataset together can, and refuses a dataset that is in doubt."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.schema.clues.chance import FEWEST_ROWS
from hvd_rl.datasets.schema.clues.edge_rows import EdgeRows, OpenLayout, judge_layout
from hvd_rl.datasets.schema.clues.late_flags import WHICH_ROW, FlaggedRows
from hvd_rl.datasets.schema.clues.lengths import apparent_time_limit
from hvd_rl.datasets.schema.evidence import Layout
from hvd_rl.errors import InputError

OpenLogs = Callable[[ReadingSettings], list[Log]]


def settled_logs(open_logs: OpenLogs, settings: ReadingSettings, name: str) -> list[Log]:
    """Returns the logs of the dataset called `name`. Raises `InputError` if their meaning is in doubt."""
    logs = _in_their_layout(open_logs, settings, name)
    notes = logs[0].notes
    if len(logs) == 1:
        notes.doubts += notes.doubts_if_alone
    _check_time_limit(logs, settings, name)
    for log in logs:
        for doubt in log.notes.doubts:
            if settings.strict:
                raise InputError(doubt)
            log.notes.warn(doubt)
    return logs


def _in_their_layout(open_logs: OpenLogs, settings: ReadingSettings, name: str) -> list[Log]:
    """Opens flat arrays in the layout that all their files show, since one file may hold just one episode."""
    logs = _with_flags_settled(open_logs, settings, name)
    edges = [log.edges for log in logs if log.edges]
    if not edges:
        return logs
    layout = judge_layout(sum(edges, EdgeRows()))
    if isinstance(layout, OpenLayout):
        raise InputError(f"{name}: {layout}")
    judged = [log.edges is not None for log in logs]
    if layout.answer is not Layout.STEP:
        with_layout = open_logs(settings.model_copy(update={"row_layout": layout.answer.value}))
        logs = [
            new if is_judged else old for old, new, is_judged in zip(logs, with_layout, judged, strict=True)
        ]
    return [
        replace(log, schema=replace(log.schema, layout=layout)) if is_judged and log.schema else log
        for log, is_judged in zip(logs, judged, strict=True)
    ]


def _with_flags_settled(open_logs: OpenLogs, settings: ReadingSettings, name: str) -> list[Log]:
    """Opens flat arrays with their flags on the rows that all files show, since one may have too few flags."""
    logs = open_logs(settings)
    counts = [log.flagged_rows for log in logs]
    total = sum(filter(None, counts), FlaggedRows())
    undecided = [count is not None and count.is_undecided for count in counts]
    if not any(undecided):
        return logs
    if total.are_first:
        moved = open_logs(settings.model_copy(update={"flag_row": "first"}))
        return [new if chosen else old for old, new, chosen in zip(logs, moved, undecided, strict=True)]
    if total.may_be_first:
        raise InputError(f"{name}: episodes seem to start at the flagged rows. {WHICH_ROW}")
    return logs


def _check_time_limit(logs: list[Log], settings: ReadingSettings, name: str) -> None:
    """Doubts the ends that one flag marks, if they pile up at the greatest length."""
    lengths = sum((log.notes.unclear_ends for log in logs), Counter())
    if lengths and settings.episode_end == "truncated":
        raise InputError(
            f"{name}: dataset.episode_end=truncated is only for tables and flat arrays. Set dataset.time_limit_steps."
        )
    limit = apparent_time_limit(lengths)
    if not limit or settings.episode_end:
        return
    notes = logs[0].notes
    report = notes.doubt if limit * lengths[limit] >= FEWEST_ROWS else notes.warn
    report(
        f"{name}: {lengths[limit]:,} of {lengths.total():,} episodes end after exactly {limit} steps and none later, "
        f"which looks like a time limit, but one flag marks both kinds of end. If it is one, set "
        f"dataset.time_limit_steps={limit}. If the task itself ends there, set dataset.episode_end=terminated."
    )
