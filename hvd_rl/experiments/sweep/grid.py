"""Expands a sweep's command line into its runs."""

import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.experiments.outputs import digest, file_names
from hvd_rl.loading import load_config, override

MAX_RUNS = 10_000
_MAX_FOLDER_NAME = 200
_QUOTED = re.compile(r"""'(?:[^']|'')*'|"(?:[^"\\]|\\.)*\"""")


class GridRun(NamedTuple):
    name: str  # its folder, relative to the sweep's
    config: Config


class Grid(NamedTuple):
    keys: list[str]  # those that have several values; `config` stands for the preset or file
    runs: list[GridRun]  # seed by seed, so that a sweep that is cut short has covered every setting


def expand(source: str, overrides: Sequence[str], seeds: int) -> Grid:
    """Every run's settings are checked here, before any of them starts."""
    axes = _axes(source, overrides)
    if (count := seeds * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"command line: that makes {count:,} runs, and a sweep holds at most {MAX_RUNS:,}.")
    keys = [key for key, values in axes.items() if len(values) > 1]
    short = {key: dict(zip(axes[key], file_names(axes[key]), strict=True)) for key in keys}
    settings: dict[str, GridRun] = {}
    for values in itertools.product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        config = load_config(values[0], [f"{key}={value}" for key, value in list(chosen.items())[1:]])
        name = ",".join(f"{file_names([key])[0]}={short[key][chosen[key]]}" for key in keys)
        if len(name) > _MAX_FOLDER_NAME:
            name = f"{name[:_MAX_FOLDER_NAME]}_{digest(name)}"
        identity = json.dumps([config.model_dump(), config.provenance.ignored])
        if twin := settings.get(identity):
            raise InputError(f"command line: {twin.name} and {name} are the same settings. Leave one out.")
        settings[identity] = GridRun(name, config)
    return Grid(keys, [_seeded(run, offset) for offset in range(seeds) for run in settings.values()])


def _seeded(run: GridRun, offset: int) -> GridRun:
    seed = f"seed={run.config.seed + offset}"
    return GridRun(f"{run.name}/{seed}".lstrip("/"), override(run.config, [seed], ("seed",)))


def _axes(source: str, overrides: Sequence[str]) -> dict[str, list[str]]:
    axes = {"config": [source] if os.path.exists(source) else split_values(source)}  # noqa: PTH110
    for word in overrides:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not equals or key in ("", "config"):
            raise InputError(f"command line: {word!r} should be a setting, such as agent.name=dqn,c51.")
        if len(axes.get(key, ())) > 1:  # a lone value gives way to a later one, as in `train`
            raise InputError(f"command line: {key} is given twice. List its values in one place: {key}=a,b.")
        axes[key] = values = split_values(text)
        if key == "seed" and len(values) > 1:
            raise InputError("command line: seed: give only the first one. --seeds counts up from it.")
        if re.fullmatch(r"\d{1,3}(,\d{3})+", text) and ",0" in text:
            raise InputError(
                f"command line: {key}: commas separate a grid's values. Write {text.replace(',', '_')}."
            )
    return axes


def split_values(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes. With nothing on one side, a comma is only a comma."""
    values, depth, start, at = [], 0, 0, 0
    while at < len(text):
        begins_value = text[:at].rstrip()[-1:] in ("", ",", "[", "{", ":")
        if begins_value and (quoted := _QUOTED.match(text, at)):
            at = quoted.end()
            continue
        depth += (text[at] in "[{") - (text[at] in "]}")
        if text[at] == "," and depth == 0:
            values.append(text[start:at].strip())
            start = at + 1
        at += 1
    values.append(text[start:].strip())
    return values if all(values) else [text]
