"""Doubts a log in which float32 loses the variation of an element of the observation."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from hvd_rl.datasets.guards import reading
from hvd_rl.datasets.log import Log
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.precision import lost_in_float32
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import Field

_MOST_CHECKED_ELEMENTS = 1024  # A larger array is an image.
_SCREENED_ROWS = 200

Blocks = Callable[[], Iterable[np.ndarray]]  # returns all of a field's rows, in the file's own dtype


def check_field(field: Field, blocks: Blocks, place: str, notes: Notes) -> None:
    """Doubts each element whose variation is lost. The first rows show which may be, and only then are all read."""
    size = math.prod(field.shape)
    if field.dtype != "float32" or size > _MOST_CHECKED_ELEMENTS:  # Whole numbers keep their type.
        return
    first_blocks = []
    for block in blocks():
        if block.dtype.itemsize <= 4 or math.prod(block.shape[1:]) != size:
            return
        first_blocks.append(block.reshape(-1, size))
        if sum(map(len, first_blocks)) >= _SCREENED_ROWS:
            break
    if not first_blocks:
        return
    first = np.concatenate(first_blocks)
    suspects = [index for index in range(size) if lost_in_float32(first[:, index])]
    if not suspects:
        return
    columns = np.concatenate([block.reshape(-1, size)[:, suspects] for block in blocks()]).T
    key = "/".join(map(str, field.path))
    for index, values in zip(suspects, columns, strict=True):
        if problem := lost_in_float32(values):
            subject = f"element {index} of {field.name}" if size > 1 else field.name
            how = f" with dataset.columns.ignore=[{key}]" if key and size == 1 else ""
            notes.doubt(f"{place}: {subject} {problem}, or leave it out{how}.")


def check_episodes(log: Log, place: str) -> None:
    """Checks every field of a log that has to be read episode by episode."""
    for number, field in enumerate(log.observation_spec.fields):

        def blocks(number: int = number) -> Iterator[np.ndarray]:
            for part in log.parts:
                for episode in part.read(Notes()):
                    yield np.asarray(episode.observations[number])

        # Damage is reported when the episodes are read for use, with its exact place.
        with contextlib.suppress(InputError), reading(place):
            check_field(field, blocks, place, log.notes)
