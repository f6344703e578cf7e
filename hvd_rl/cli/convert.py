"""`hvd-rl convert` writes a dataset again as RLDS."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hvd_rl.errors import InputError

if TYPE_CHECKING:
    from hvd_rl.specs.episodes import Episode


def command(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="DATASET... OUT [KEY=VALUE...]",
            help="Files, folders or globs; a new folder; and reading options such as time_limit_steps=200.",
        ),
    ],
) -> None:
    """Write a dataset again as RLDS, which TFDS opens and ranks share out by episode."""
    from hvd_rl.datasets.command_line import open_named, print_warnings, printable, split_words, with_progress
    from hvd_rl.datasets.formats.rlds.writer import write_rlds

    paths, options = split_words(arguments)
    if len(paths) < 2:
        raise InputError("Name a dataset and a new folder: hvd-rl convert DATASET OUT")
    dataset = open_named(paths[:-1], options)
    out = Path(paths[-1]).expanduser()
    episode_ids: set[int | str] = set()
    transitions = 0

    def counted_episodes() -> Iterator["Episode"]:
        nonlocal transitions
        for block in with_progress(dataset):
            episode_ids.update(block.ids)
            transitions += int((block.lengths - block.leads).sum())
            yield from block

    write_rlds(out, counted_episodes(), dataset, frame_stack=dataset.frame_stack)
    print(printable(f"Wrote {transitions:,} transitions in {len(episode_ids):,} episodes to {out}."))
    for reason, count in dataset.dropped.items():
        print(printable(f"Rows dropped: {count:,}: {reason}."))
    print_warnings(dataset)
