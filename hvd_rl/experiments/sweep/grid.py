"""Expands a sweep's command line into its runs."""

import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from hvd_rl.config.secrets import masked
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.experiments.file_names import file_names, short_digest
from hvd_rl.loading import load_config, override
from hvd_rl.masking import scrubbed

MAX_RUNS = 10_000
_MAX_FOLDER_NAME_LENGTH = 200
_YAML_QUOTED_TEXT = re.compile(r"""'(?:[^']|'')*'|"(?:[^"\\]|\\.)*\"""")

_Axes = dict[str, list[str]]  # by key, its values as they were typed; `config` stands for the preset or file


class GridRun(NamedTuple):
    name: str  # its folder, relative to the sweep's
    config: Config


class Grid(NamedTuple):
    """All the runs that a sweep's command asks for."""

    keys: list[str]  # those that have several values; `config` stands for the preset or file
    runs: list[GridRun]  # seed by seed, so that a sweep that is cut short has covered every setting


def expand(source: str, overrides: Sequence[str], seeds: int) -> Grid:
    """Returns a run for each combination of values and each seed.

    Every run's config is loaded here, so a wrong one raises InputError before any run starts.
    """
    axes = _read_axes(source, overrides)
    count = seeds * math.prod(len(values) for values in axes.values())
    if count > MAX_RUNS:
        raise InputError(f"command line: that makes {count:,} runs, and a sweep holds at most {MAX_RUNS:,}.")
    swept_keys = [key for key, values in axes.items() if len(values) > 1]
    combinations = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    configs = [_load(combination) for combination in combinations]  # which makes their secrets known
    name_parts = {key: _name_parts(key, axes[key]) for key in swept_keys}

    runs_by_settings: dict[str, GridRun] = {}
    for combination, config in zip(combinations, configs, strict=True):
        name = _folder_name([name_parts[key][combination[key]] for key in swept_keys])
        # Keys that this agent ignores count, so that a grid can vary a key which only some of its agents have.
        settings = json.dumps([masked(config).model_dump(), config.provenance.ignored])
        if twin := runs_by_settings.get(settings):
            raise InputError(f"command line: {twin.name} and {name} are the same settings. Leave one out.")
        runs_by_settings[settings] = GridRun(name, config)
    runs = [_with_seed(run, offset) for offset in range(seeds) for run in runs_by_settings.values()]
    return Grid(swept_keys, runs)


def _load(combination: dict[str, str]) -> Config:
    overrides = [f"{key}={value}" for key, value in combination.items() if key != "config"]
    return load_config(combination["config"], overrides)


def _name_parts(key: str, values: list[str]) -> dict[str, str]:
    """Returns, for each of a key's values, the `key=value` that stands for it in a folder's name."""
    (safe_key,) = file_names([key])
    labels = [scrubbed(value) for value in values]
    if len(set(labels)) < len(set(values)):
        raise InputError(
            f"command line: {key}: its values differ only in a secret, which cannot name a folder. "
            f"Put them in environment variables: '{key}=${{env:FIRST}},${{env:SECOND}}'."
        )
    return {value: f"{safe_key}={name}" for value, name in zip(values, file_names(labels), strict=True)}


def _folder_name(parts: list[str]) -> str:
    name = ",".join(parts)
    if len(name) > _MAX_FOLDER_NAME_LENGTH:
        return f"{name[:_MAX_FOLDER_NAME_LENGTH]}_{short_digest(name)}"
    return name


def _with_seed(run: GridRun, offset: int) -> GridRun:
    seed = f"seed={run.config.seed + offset}"
    name = f"{run.name}/{seed}" if run.name else seed
    return GridRun(name, override(run.config, [seed], ("seed",)))


def _read_axes(source: str, overrides: Sequence[str]) -> _Axes:
    is_one_file = os.path.exists(source)  # noqa: PTH110 (pathlib's check raises on a very long name)
    axes = {"config": [source] if is_one_file else split_values(source)}
    for word in overrides:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not equals or key in ("", "config"):
            raise InputError(f"command line: {word!r} should be a setting, such as agent.name=dqn,c51.")
        if len(axes.get(key, ())) > 1:  # a lone value gives way to a later one, as in `train`
            raise InputError(f"command line: {key} is given twice. List its values in one place: {key}=a,b.")
        axes[key] = split_values(text)
        if key == "seed" and len(axes[key]) > 1:
            raise InputError("command line: seed: give only the first one. --seeds counts up from it.")
        if _has_thousands_separators(text):
            raise InputError(
                f"command line: {key}: commas separate a grid's values. Write {text.replace(',', '_')}."
            )
    return axes


def _has_thousands_separators(text: str) -> bool:
    """Returns True for `50,000`, and False for `128,256`, which may well be two values."""
    return bool(re.fullmatch(r"\d{1,3}(,\d{3})+", text)) and ",0" in text


def split_values(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes.

    If that would leave an empty value, the whole text is one value, as in `dataset.decimal=,`.
    """
    values = []
    bracket_depth = 0
    value_start = 0
    position = 0
    while position < len(text):
        quoted = _quoted_text_at(text, position)
        if quoted:
            position = quoted.end()
            continue
        character = text[position]
        if character in "[{":
            bracket_depth += 1
        elif character in "]}":
            bracket_depth -= 1
        elif character == "," and bracket_depth == 0:
            values.append(text[value_start:position].strip())
            value_start = position + 1
        position += 1
    values.append(text[value_start:].strip())
    return values if all(values) else [text]


def _quoted_text_at(text: str, position: int) -> re.Match[str] | None:
    """Matches a quoted text. As in YAML, a quote opens one only where a value begins, and not in `bob's`."""
    before = text[:position].rstrip()
    if before and not before.endswith((",", "[", "{", ":")):
        return None
    return _YAML_QUOTED_TEXT.match(text, position)
