"""Makes the user's values storable: Python objects become plain data or text, and paths become absolute."""

import functools
import glob
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.config.frames import as_paths
from hvd_rl.config.keys import CODE_KEYS, WRAPPERS
from hvd_rl.config.objects import portable_id, reference_to, resolve_main
from hvd_rl.errors import InputError
from hvd_rl.urls import redacted, require_no_credentials, url_of

PATH_KEYS = ("dataset.path", "dataset.cache_folder", "agent.initial_weights", "checkpoint.mirror")


def from_python(values: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Returns a dict's values as a YAML file would give them. Classes and functions are left for `storable`."""
    plain_values = {}
    for key, value in values.items():
        key_place = f"{place}: {key}"
        try:
            plain_values[key] = as_paths(value) if key == "dataset.path" else _plain(value)
        except InputError as error:
            raise InputError(f"{key_place}: {error}") from None
        _warn_of_retyped_arguments(key, value, key_place)
        _refuse_live_env(key, value, key_place)
    return plain_values


def _plain(value: Any) -> Any:
    """Returns `value` with its NumPy values, paths and containers as Python's numbers, text, lists and dicts."""
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.1, not 0.10000000149
    if isinstance(value, np.ndarray):
        return _plain(list(value) if value.ndim else value[()])
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if _is_sequence(value):
        return [_plain(item) for item in value]
    return value


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _warn_of_retyped_arguments(key: str, value: Any, place: str) -> None:
    """Warns if an argument for the user's code will reach that code as another type."""
    if "kwargs" not in key and key != WRAPPERS:
        return
    if key == WRAPPERS and type(value) is tuple:
        value = list(value)  # the list of wrappers is not itself an argument
    type_name = _first_retyped(value)
    if type_name:
        warnings.warn(
            f"{place}: your code gets a list or a text in place of this {type_name}, since a run stores its "
            "settings as YAML. Convert it back there, and pass a list or a text to silence this.",
            stacklevel=3,
        )


def _first_retyped(value: Any) -> str | None:
    """Returns the type name of the first part of `value` that would behave otherwise after `_plain`, if any."""
    if isinstance(value, Mapping | list):
        parts = value.values() if isinstance(value, Mapping) else value
        for part in parts:
            type_name = _first_retyped(part)
            if type_name:
                return type_name
        return None
    if isinstance(value, np.ndarray | os.PathLike) or _is_sequence(value):
        return type(value).__name__
    return None


def _refuse_live_env(key: str, value: Any, place: str) -> None:
    """Refuses an env where a way to make one is needed. An env's class is such a way, but only as `env.factory`."""
    if key not in ("env.id", "env.factory") or not hasattr(value, "step"):
        return
    if key == "env.factory" and isinstance(value, type):
        return
    raise InputError(
        f"{place}: each actor makes envs of its own. Set env.factory to the env's class, or to "
        "a function that returns a new env, and env.kwargs to its arguments."
    )


def storable(values: Mapping[str, Any], folder: Path, place: str) -> dict[str, Any]:
    """Returns the values in a form that means the same in any process and from any working folder.

    Code becomes the text that names it, and paths become absolute. `folder` is the one that they are relative to.
    """
    return {key: _storable(key, value, folder, f"{place}: {key}") for key, value in values.items()}


def _storable(key: str, value: Any, folder: Path, place: str) -> Any:
    if key in PATH_KEYS or key == "tracking.uri":
        locations = value if isinstance(value, list) else [value]
        for location in locations:
            _check_location(key, str(location), place)

    if key in PATH_KEYS:
        if isinstance(value, list):
            return [_absolute(path, folder) for path in value]
        return _absolute(value, folder)
    if key == "tracking.uri":
        is_keyword = value == "offline" or str(value).startswith("databricks")
        return value if is_keyword else _absolute(value, folder)
    if key == "actors.python" and "/" in str(value):  # a bare name is looked for on PATH
        return _absolute(value, folder)

    name_code = functools.partial(_code_reference, key=key, folder=folder, place=place)
    if key == WRAPPERS and value is not None:
        return map_wrappers(name_code, value if isinstance(value, list) else [value])
    if key == "env.id" and isinstance(value, str):
        return name_code(value) if ".py:" in value else portable_id(value, place)
    if key in CODE_KEYS:
        return name_code(value)
    return value


def _code_reference(code: Any, key: str, folder: Path, place: str) -> Any:
    """Returns `module:name` or `/absolute/file.py:name` for an object or for the text that names it."""
    if key.startswith("env."):  # only actors lack this program's `__main__`
        code = resolve_main(code)
    if callable(code):
        return reference_to(code, place)
    if isinstance(code, str):
        file, _, name = code.rpartition(":")
        if file.endswith(".py"):
            return f"{_absolute(file, folder)}:{name}"
    return code


def map_wrappers(change: Callable[[Any], Any], wrappers: list[Any]) -> list[Any]:
    """Applies `change` to the code of each wrapper. A wrapper is code, or a dict from code to keyword arguments."""
    changed = []
    for wrapper in wrappers:
        if isinstance(wrapper, dict):
            changed.append({change(code): kwargs for code, kwargs in wrapper.items()})
        else:
            changed.append(change(wrapper))
    return changed


def _check_location(key: str, location: str, place: str) -> None:
    """Refuses a path or URL that holds credentials, or that is of a kind which this key does not take."""
    require_no_credentials(location, place, query_is_safe=key == "tracking.uri")
    url = url_of(location)
    if url and key in ("dataset.cache_folder", "agent.initial_weights"):
        raise InputError(f"{place}: takes a folder on this host, and {url} is a URL. Copy or mount it.")
    if key != "checkpoint.mirror":
        return
    is_mistyped_url = not url and _has_scheme(location)
    is_web_url = url is not None and url.startswith("http")
    if not location or is_mistyped_url or is_web_url:
        raise InputError(
            f"{place}: should be a folder, or a URL such as s3://BUCKET/FOLDER; got {redacted(location)!r}. "
            "An S3 server of your own is named by AWS_ENDPOINT_URL."
        )


def _has_scheme(location: str) -> bool:
    return ":" in location.partition("/")[0]


def _absolute(path: Any, folder: Path) -> Any:
    """Returns a path as seen from `folder`, or from the working folder if it exists only there.

    A URL stays as it is, and so does anything that is not a path, which validation will refuse.
    """
    if not isinstance(path, str) or not path or _has_scheme(path):
        return path
    expanded = Path(path).expanduser()
    # Unlike `Path.resolve`, `abspath` leaves symbolic links as they are.
    from_folder = os.path.abspath(folder / expanded)  # noqa: PTH100
    from_working_folder = os.path.abspath(expanded)  # noqa: PTH100
    if not _matches_a_file(from_folder) and _matches_a_file(from_working_folder):
        return from_working_folder
    return from_folder


def _matches_a_file(pattern: str) -> bool:
    return os.path.exists(pattern) or any(glob.iglob(pattern))  # noqa: PTH110, PTH207
