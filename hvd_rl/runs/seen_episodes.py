"""`seen_episodes.npz`: traces of every episode that a run's policy was trained on or picked by.

A verdict leaves those out. The file has no ids and no features, only hashes and a few sums for each episode;
`ope/recognition.py` makes them, and finds them again in a log.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvd_rl.atomic import write_whole
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.runs.array_files import pack, unpack
from hvd_rl.runs.config_file import read_config
from hvd_rl.runs.format_version import FORMAT_VERSION, require_readable
from hvd_rl.runs.policy_file import DAMAGE
from hvd_rl.runs.remote_sync.layout import SEEN_EPISODES


class SeenLog(NamedTuple):
    """The *anchors* of the episodes in a log that was learned from: each one's first step and its last."""

    fingerprint: str  # of the log
    # A step's signature is (its values - mean) @ projection. `elements` names those values.
    elements: list[str]
    mean: np.ndarray
    projection: np.ndarray
    # Each of these has a row for each anchor.
    signatures: np.ndarray
    id_hashes: np.ndarray
    dates: np.ndarray  # NaN in a log without them
    is_first: np.ndarray
    is_seen: np.ndarray  # false for an episode that was kept back


_ARRAYS = SeenLog._fields[2:]


class SeenEpisodes(NamedTuple):
    logs: list[SeenLog]
    is_complete: bool  # false if the policy descends from one that learned from a log and kept no such file


def read_seen_episodes(run: Path) -> SeenEpisodes | None:
    """Returns None for a run without the file, which may be from an earlier release."""
    file = run / SEEN_EPISODES
    if not file.is_file():
        return None
    try:
        arrays = unpack(file.read_bytes())
        facts = json.loads(arrays["facts"].tobytes())
        require_readable(file, facts["format_version"])
        logs = [
            SeenLog(log["fingerprint"], log["elements"], *(arrays[f"{number}/{name}"] for name in _ARRAYS))
            for number, log in enumerate(facts["logs"])
        ]
        return SeenEpisodes(logs, facts["is_complete"])
    except DAMAGE as error:
        raise InputError(f"{file}: is damaged ({error}). Restore it, or delete it.") from None


def keep_seen_episodes(run: Path, config: Config, present: SeenLog | None, *, resumes: bool) -> None:
    """Writes the file for a job that sees the `present` log, after all that its weights have seen before."""
    earlier = read_seen_episodes(run) if resumes else None
    if earlier is None:
        earlier = _of_starting_policy(config)
    logs = [log for log in earlier.logs if present is None or not _is_same(log, present)]
    logs += [present] if present else []
    if not logs and not config.agent.initial_weights:
        (run / SEEN_EPISODES).unlink(missing_ok=True)
        return
    facts = {
        "format_version": FORMAT_VERSION,
        "is_complete": earlier.is_complete,
        "logs": [{"fingerprint": log.fingerprint, "elements": log.elements} for log in logs],
    }
    arrays = {f"{number}/{name}": getattr(log, name) for number, log in enumerate(logs) for name in _ARRAYS}
    write_whole(
        run / SEEN_EPISODES, pack({"facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)} | arrays)
    )


def has_seen_nothing(config: Config) -> bool:
    return not (config.dataset.paths or config.agent.initial_weights)


def _of_starting_policy(config: Config) -> SeenEpisodes:
    if not config.agent.initial_weights:
        return SeenEpisodes([], is_complete=True)
    source = Path(config.agent.initial_weights)
    try:
        return read_seen_episodes(source) or SeenEpisodes([], has_seen_nothing(read_config(source)))
    except InputError:
        return SeenEpisodes([], is_complete=False)


def _is_same(first: SeenLog, second: SeenLog) -> bool:
    return first.fingerprint == second.fingerprint and np.array_equal(
        np.sort(first.id_hashes[first.is_seen]), np.sort(second.id_hashes[second.is_seen])
    )
