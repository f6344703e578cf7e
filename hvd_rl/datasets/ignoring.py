"""Leaves keys of the observation out of a log: those that hold no numbers, and those that the user names."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import compress

from hvd_rl.datasets.guards import Unreadable, listing
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.values import MASK_KEY, FieldPath
from hvd_rl.specs.episodes import EpisodeBlock


def without_ignored(log: Log, ignore: list[str]) -> Log:
    """Returns the log without the keys in `ignore`, which has names such as `mission`, `arm` or `arm/camera`."""
    ignored = _keys_in(ignore)
    _doubt_unconfirmed_keys(log, ignored)
    _doubt_unknown_keys(log, ignored)
    fields = log.observation_spec.fields
    kept = [ignored.isdisjoint(_names_of(field.path)) for field in fields]
    if not any(kept):
        raise Unreadable(
            "its observations have no key left that holds numbers. Check dataset.columns.ignore."
        )
    mask_width = 0 if MASK_KEY in ignored else log.mask_width
    if all(kept) and mask_width == log.mask_width:
        return log

    def read(part: LogPart, notes: Notes) -> Iterator[EpisodeBlock]:
        for block in map(EpisodeBlock.of, part.read(notes)):
            observations = tuple(compress(block.observations, kept))
            yield replace(block, observations=observations, masks=block.masks if mask_width else None)

    spec = replace(log.observation_spec, fields=tuple(compress(fields, kept)))
    parts = [part._replace(read=partial(read, part)) for part in log.parts]
    return replace(log, observation_spec=spec, parts=parts, mask_width=mask_width)


def is_ignored(path: FieldPath, ignore: list[str]) -> bool:
    return not _keys_in(ignore).isdisjoint(_names_of(path))


def _keys_in(ignore: list[str]) -> set[str]:
    return {name.lower().removeprefix("observation/").removeprefix("observations/") for name in ignore}


def _doubt_unconfirmed_keys(log: Log, ignored: set[str]) -> None:
    for path in log.notes.left_out:
        if ignored.isdisjoint(_names_of(path)):
            key = "/".join(map(str, path))
            log.notes.doubt(
                f"{log.files[0]}: observation/{key} is not an array of numbers, so a policy cannot see it. "
                f"To do without it, set dataset.columns.ignore=[{key}]."
            )


def _doubt_unknown_keys(log: Log, ignored: set[str]) -> None:
    known = {MASK_KEY} if log.mask_width else set()
    for path in [*log.notes.left_out, *(field.path for field in log.observation_spec.fields)]:
        known |= _names_of(path)
    arrays = {column.name.lower() for column in log.schema.columns} if log.schema else set()
    if unknown := ignored - known - arrays:
        log.notes.doubt(
            f"{log.files[0]}: dataset.columns.ignore names {listing(sorted(unknown))}, which its observations do "
            f"not have. Their keys are: {listing(sorted(known))}."
        )


def _names_of(path: FieldPath) -> set[str]:
    """Returns the names that leave an array out: its key's, and those of the keys around it.

    A tuple's member has no name, because leaving it out would renumber the others.
    """
    return {
        "/".join(map(str, path[:depth])).lower() for depth, key in enumerate(path, 1) if isinstance(key, str)
    }
