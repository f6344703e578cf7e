"""What the commands that read datasets share: paths and options from their words, progress, and safe output."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from hvd_rl.config.yaml_text import parse_yaml
from hvd_rl.console import Console
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.datasets.opening import open_dataset
from hvd_rl.errors import InputError
from hvd_rl.specs.episodes import EpisodeBlock

# Their values are text that YAML would misread, such as `,`, `%d/%m` or a column called `no`.
_VERBATIM = re.compile(
    r"decimal|sheet|encoding|time_format|policy_id|splits|action_labels|terminal_values|missing_action|columns\..+"
)


def split_words(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the paths, and the reading options such as `action_count=6` or `dataset.columns.reward=profit`."""
    paths: list[str] = []
    options: dict[str, Any] = {}
    for word in words:
        match = re.fullmatch(r"(?:dataset\.)?(\w+(?:\.\w+)?)=(.*)", word, re.DOTALL)
        if not match or os.path.lexists(word):
            paths.append(word)
            continue
        key, text = match.groups()
        verbatim = _VERBATIM.fullmatch(key) and not text.startswith("[")
        value = text if verbatim else parse_yaml(text, f"command line: {key}")
        group, _, name = key.rpartition(".")
        target = options.setdefault(group, {}) if group else options
        if not isinstance(target, dict) or name in target:
            raise InputError(f"command line: {key} is set twice.")
        target[name] = value
    return paths, options


def open_named(paths: list[str], options: dict[str, Any]) -> Dataset:
    """Opens the dataset that `split_words` found on a command line."""
    if not paths or "path" in options:
        raise InputError("Name a dataset as a plain argument: a file, a folder or a glob.")
    return open_dataset(paths, **options)


def with_progress(dataset: Dataset) -> Iterator[EpisodeBlock]:
    """Yields the dataset's episodes, and shows on standard error how far the reading is."""
    transitions = 0
    with Console().task("Reading") as show:
        for part, block in dataset.blocks_by_part():
            yield block
            transitions += int((block.lengths - block.leads).sum())
            show(part / len(dataset.parts), f"Reading: {transitions:,} transitions")


def printable(text: str) -> str:
    """Returns text with escapes for what a terminal would obey or the locale lacks, as a user's names may hold."""
    safe = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


def print_warnings(dataset: Dataset) -> None:
    for warning in dataset.warnings:
        Console().warn(printable(warning))
