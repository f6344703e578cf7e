"""A run's `config.yaml`, and the `launch.yaml` that a sweep writes for each run.

Such a file has a comment that marks it as ours, every setting, and an `origin` entry. That says what the preset and
the defaults were when the run began, by how they differ from the settings above it.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvd_rl.agents.configuring import make_config
from hvd_rl.agents.registry import every_key
from hvd_rl.arguments import as_typed_json
from hvd_rl.atomic import write_whole
from hvd_rl.config.keys import OPEN_KEYS, flat_settings, flatten
from hvd_rl.config.layers import Layer, merge
from hvd_rl.config.provenance import Origin
from hvd_rl.config.secrets import Names, map_leaves, masked, stored_values
from hvd_rl.config.settings import Config
from hvd_rl.config.yaml_text import BasedNumber, format_yaml, read_yaml
from hvd_rl.errors import InputError
from hvd_rl.runs import migrations
from hvd_rl.runs.format_version import FORMAT_VERSION, require_readable

ORIGIN = "origin"
RUN_MARK = "# hvd_rl run folder, format version "
SWEEP_MARK = "# hvd_rl sweep, format version "
_MARK = re.compile(rf"(?:{RUN_MARK}|{SWEEP_MARK})(\d{{1,9}})")


def write_config(run: Path, config: Config) -> None:
    _write(run / "config.yaml", RUN_MARK, to_data(config))


def write_sweep_config(file: Path, config: Config) -> None:
    """Also writes the keys of other agents that the user set, so that the run can warn of them."""
    data = to_data(config)
    for key, value in config.provenance.ignored.items():
        if config.provenance.origin and key in config.provenance.origin.given:
            data["agent"][key.removeprefix("agent.")] = value
    _write(file, SWEEP_MARK, data)


def _write(file: Path, mark: str, data: dict[str, Any]) -> None:
    write_whole(file, f"{mark}{FORMAT_VERSION}\n{format_yaml(data)}".encode())


def is_run(run: Path) -> bool:
    return _first_line(run / "config.yaml").startswith(RUN_MARK)


def is_stored_config(file: Path, data: dict[str, Any]) -> bool:
    """Returns whether a run or a sweep wrote this file, whose YAML is `data`."""
    return ORIGIN in data or _MARK.match(_first_line(file)) is not None


def read_config(run: Path) -> Config:
    """Returns a run's settings, without running any code that they name."""
    file = run / "config.yaml"
    if not (is_run(run) or (file.is_file() and (run / "checkpoints").is_dir())):
        raise InputError(f"{run}: is not a run folder. `hvd-rl train` writes one, with a config.yaml in it.")
    data = read_yaml(file)
    if not isinstance(data, dict):
        raise InputError(f"{file}: holds no settings.")
    return _config_of(stored_layer(file, data))


def stored_layer(file: Path, data: dict[str, Any]) -> Layer:
    """Returns the settings and the origin in a file of any format version, whose YAML is `data`."""
    if mark := _MARK.match(_first_line(file)):
        require_readable(file, int(mark[1]))
    return _layer_of(migrations.config_data(file, data), str(file))


def to_data(config: Config) -> dict[str, Any]:
    """Returns what the file holds, as JSON values. No secret is among them."""
    safe_config = masked(config)
    data = safe_config.model_dump()
    for key, value in stored_values(config).items():
        section, _, name = key.partition(".")
        data[section][name] = as_typed_json(value)
    origin = config.provenance.origin
    if origin:
        flat = flat_settings(safe_config)
        data[ORIGIN] = {
            "preset": origin.preset,
            "replaced": {
                str(key): value for key, value in origin.inherited.items() if flat.get(key, ...) != value
            },
            "added": [str(key) for key in flat if key not in origin.inherited],
        }
    return data


def from_data(data: dict[str, Any], place: str) -> Config:
    """Returns the config that `to_data` made this of."""
    return _config_of(_layer_of(data, place))


def _layer_of(data: dict[str, Any], place: str) -> Layer:
    values = flatten({key: value for key, value in data.items() if key != ORIGIN}, place, every_key)
    values = {key: map_leaves(_as_stored, value, (key,)) for key, value in values.items()}
    return Layer(place, values, is_stored=True, origin=_origin_of(data.get(ORIGIN), values))


def _as_stored(_names: Names, leaf: Any) -> Any:
    """We write numbers in decimal, so a `0x10` is a text."""
    return str(leaf) if isinstance(leaf, BasedNumber) else leaf


def _origin_of(entry: Any, values: dict[str, Any]) -> Origin | None:
    try:
        unchanged = {key: value for key, value in values.items() if key not in (*entry["added"], *OPEN_KEYS)}
        return Origin(entry["preset"], unchanged | entry["replaced"])
    except (KeyError, TypeError):  # it is absent, or somebody has edited it
        return None


def _config_of(layer: Layer) -> Config:
    values = merge([layer])
    config = make_config(values, dict.fromkeys(values, layer.place), trusted=False)
    return config.with_provenance(replace(config.provenance, origin=layer.origin))


def _first_line(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            return stream.readline(200)
    except OSError:
        return ""
