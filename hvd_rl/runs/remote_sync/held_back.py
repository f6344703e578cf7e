"""Keeps a folder's summary from saying that the run is done until its mirror has the result.

Whoever reads `finished` may throw the machine away. So the folder's summary says `stopped` meanwhile, and carries the
real ending along. The mirror gets the real one, and last of all files.
"""

from pathlib import Path

from hvd_rl.atomic import write_json
from hvd_rl.runs.summary_file import Summary, read_summary

_REAL_ENDING = "once_mirrored"
_ENDING_KEYS = ("status", "stop_reason")


def held_back(summary: Summary) -> Summary:
    """Returns what the folder holds in place of the summary of a run that is done."""
    ending = {key: summary[key] for key in _ENDING_KEYS if key in summary}
    return summary | {"status": "stopped", "stop_reason": "checkpoint.mirror", _REAL_ENDING: ending}


def is_held_back(summary: Summary) -> bool:
    return _REAL_ENDING in summary


def once_mirrored(summary: Summary) -> Summary:
    """Undoes `held_back`, and returns any other summary as it is."""
    if not is_held_back(summary):
        return summary
    others = {key: value for key, value in summary.items() if key not in ("stop_reason", _REAL_ENDING)}
    return others | summary[_REAL_ENDING]


def release_summary(run: Path) -> None:
    """Gives the folder's summary its real ending, if that is held back."""
    summary = read_summary(run)
    if summary and is_held_back(summary):
        write_json(run / "summary.json", once_mirrored(summary))
