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
    """`ignore` has names such as `mission`, `arm` or `arm/camera`."""
    names = {name.lower().removeprefix("observation/").removeprefix("observations/") for name in ignore}
    fields, place = log.observation_spec.fields, log.files[0]
    for path in log.notes.left_out:
        if not names & _names(path):
            key = "/".join(map(str, path))
            log.notes.warn(
                f"{place}: observation/{key} is not an array of numbers, so it is left out. "
                f"To confirm that, set dataset.columns.ignore=[{key}]."
            )
    known = {MASK_KEY} if log.mask_width else set()
    known = known.union(*map(_names, [*log.notes.left_out, *(field.path for field in fields)]))
    if unknown := names - known:
        log.notes.warn(
            f"{place}: dataset.columns.ignore names {listing(sorted(unknown))}, which its observations do not "
            f"have. Their keys are: {listing(sorted(known))}."
        )
    kept = [not names & _names(field.path) for field in fields]
    if not any(kept):
        raise Unreadable(
            "its observations have no key left that holds numbers. Check dataset.columns.ignore."
        )
    mask_width = 0 if MASK_KEY in names else log.mask_width
    if all(kept) and mask_width == log.mask_width:
        return log

    def read(part: LogPart, notes: Notes) -> Iterator[EpisodeBlock]:
        for block in map(EpisodeBlock.of, part.read(notes)):
            observations = tuple(compress(block.observations, kept))
            yield replace(block, observations=observations, masks=block.masks if mask_width else None)

    spec = replace(log.observation_spec, fields=tuple(compress(fields, kept)))
    parts = [part._replace(read=partial(read, part)) for part in log.parts]
    return replace(log, observation_spec=spec, parts=parts, mask_width=mask_width)


def _names(path: FieldPath) -> set[str]:
    """Those of the key and of the keys around it. Leaving out a tuple's member would renumber the others."""
    return {"/".join(map(str, path[: n + 1])).lower() for n, key in enumerate(path) if isinstance(key, str)}
