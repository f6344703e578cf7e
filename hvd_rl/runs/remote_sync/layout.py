"""The names of a mirror's files. They are those of a run folder, with `mirror.json` beside them.

A name is a path relative to the mirror, and so also to the run folder. Whatever has none of these names is the user's,
and is neither fetched nor removed.
"""

import re
import zlib
from collections.abc import Collection, Sequence

from hvd_rl.runs.array_files import FileEntry
from hvd_rl.runs.checkpoints.manifests import folder_name
from hvd_rl.runs.code import CODE_FOLDER

RECORD = "mirror.json"
SUMMARY = "summary.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
TRACKING = "tracking.json"
SEEN_EPISODES = "seen_episodes.npz"
POLICY = "policy.npz"
BEST_POLICY = "best_policy.npz"
CHECKPOINTS_FOLDER = "checkpoints"
REPLAY_FOLDER = "checkpoints/replay"
TENSORBOARD_FOLDER = "tensorboard"

# The common files are all that a run has beside its checkpoints and its summary. They are copied in this order.
TRAINING_FILES = (METRICS, "changes.jsonl", SEEN_EPISODES, TRACKING, BEST_POLICY, POLICY)
COMMON_FILES = (CONFIG, *TRAINING_FILES)
COMMON_FOLDERS = (CODE_FOLDER, TENSORBOARD_FOLDER)

# These patterns also match the folders on the way to a file, because a listing enters only folders that match.
_IN_CODE = re.compile(rf"{CODE_FOLDER}(/[0-9a-f]{{16}}(/(?!\.|__pycache__)[^/]+)*)?")
_IN_TENSORBOARD = re.compile(r"tensorboard(/events\.out\.tfevents\.[^/]+)?")
_IN_REPLAY = re.compile(r"checkpoints(/replay(/[0-9a-f]{32}\.npz\.lz4)?)?")
_IN_NUMBERED_FOLDER = re.compile(
    r"checkpoints/(?P<number>\d{6}|[1-9]\d{6,})(/(manifest\.json|learner\.npz|priorities-\d+\.npz\.lz4))?"
)


def is_ours(name: str) -> bool:
    return name in (RECORD, SUMMARY) or is_common(name) or in_checkpoints(name)


def is_common(name: str) -> bool:
    return name in COMMON_FILES or in_common_folder(name)


def in_common_folder(name: str) -> bool:
    return bool(_IN_CODE.fullmatch(name) or _IN_TENSORBOARD.fullmatch(name))


def in_checkpoints(name: str) -> bool:
    return bool(_IN_REPLAY.fullmatch(name) or _IN_NUMBERED_FOLDER.fullmatch(name))


def checkpoint_number(name: str) -> int | None:
    """Returns the number of the checkpoint in whose folder the file lies. A segment of replay has none."""
    match = _IN_NUMBERED_FOLDER.fullmatch(name)
    return int(match["number"]) if match else None


def committed_numbers(names: Collection[str]) -> list[int]:
    """Returns the numbers of the checkpoints whose manifests are among `names`, newest first."""
    numbers = {checkpoint_number(name) for name in names}
    committed = [number for number in numbers if number is not None and manifest_name(number) in names]
    return sorted(committed, reverse=True)


def manifest_name(number: int) -> str:
    return f"{CHECKPOINTS_FOLDER}/{folder_name(number)}/manifest.json"


def name_of(entry: FileEntry) -> str:
    """Returns the mirror's name for a file that a manifest names."""
    return f"{CHECKPOINTS_FOLDER}/{entry['file']}"


def folder_of(name: str) -> str:
    folder, _, _ = name.rpartition("/")
    return folder


def rank_for(name: str, ranks: Sequence[int]) -> int:
    """Returns which of `ranks` moves a file. Every rank gets the same answer, and the files are spread evenly."""
    return ranks[zlib.crc32(name.encode()) % len(ranks)]
