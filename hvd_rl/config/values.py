"""Makes the user's values storable: Python objects become plain data or text, and paths become absolute."""

import enum
import functools
import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from hvd_rl.config.frames import as_paths
from hvd_rl.config.keys import ARGUMENT_KEYS, CODE_KEYS, MAX_DEPTH, PATH_KEYS, WRAPPERS
from hvd_rl.config.objects import portable_id, reference_to, resolve_main
from hvd_rl.config.provenance import References
from hvd_rl.config.secrets import (
    LOCATION_KEYS,
    Names,
    expanded,
    is_kept_as_written,
    map_leaves,
    own_name,
    remember_secrets,
)
from hvd_rl.config.yaml_text import BasedNumber
from hvd_rl.errors import InputError
from hvd_rl.masking import REFERENCE
from hvd_rl.urls import redacted, require_no_credentials, url_of


def from_python(values: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Returns a dict's values as a run can store them. Classes and functions are left for `storable`."""
    plain_values = {}
    for key, value in values.items():
        key_place = f"{place}: {key}"
        if key == WRAPPERS and type(value) is tuple:
            value = list(value)  # the list of wrappers is not itself an argument
        try:
            if key == "dataset.path":
                plain_values[key] = as_paths(value)
            else:
                plain_values[key] = _plain(value, is_argument=key.startswith(ARGUMENT_KEYS))
        except InputError as error:
            raise InputError(f"{key_place}: {error}") from None
        _refuse_live_env(key, value, key_place)
    return plain_values


def _plain(value: Any, *, is_argument: bool, depth: int = 0) -> Any:
    """Returns `value` with its NumPy values, paths and containers as Python's numbers, text, lists and dicts.

    An argument for the user's code keeps its tuples and paths, and is refused if it would behave otherwise.
    """
    if depth > MAX_DEPTH:
        raise InputError(f"is nested more than {MAX_DEPTH} deep.")
    inner = functools.partial(_plain, is_argument=is_argument, depth=depth + 1)
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.1, not 0.10000000149
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.ndim:
        return inner(value[()])
    if isinstance(value, Mapping):
        return {key: inner(item) for key, item in value.items()}
    is_sequence = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)
    if is_argument:
        if type(value) is tuple:
            return tuple(inner(item) for item in value)
        if isinstance(value, PurePath):
            return value
        if isinstance(value, enum.Enum) or (is_sequence and not isinstance(value, list)):
            raise InputError(
                f"a run cannot store this {type(value).__name__}, and your code would get another type. "
                "Bind it to your class or function with functools.partial and name that, or pass a plain value or list."
            )
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return [inner(item) for item in value] if is_sequence else value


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
    A reference to the environment is read here if its key is stored with its value, and else by `resolved`.
    """
    remember_secrets(values)

    def expand(names: Names, leaf: Any) -> Any:
        return expanded(leaf, names, place) if isinstance(leaf, str) else leaf

    storable_values = {}
    for key, value in values.items():
        if not is_kept_as_written(key):
            value = map_leaves(expand, value, (key,))
        storable_values[key] = _storable(key, value, folder, f"{place}: {key}")
    return storable_values


def with_based_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns settings from YAML in which an unquoted `0x10` is a number for the user's code, and else a name."""

    def read(names: Names, leaf: Any) -> Any:
        if not isinstance(leaf, BasedNumber):
            return leaf
        return int(leaf, 0) if names[0].startswith(ARGUMENT_KEYS) else str(leaf)

    return {key: map_leaves(read, value, (key,)) for key, value in values.items()}


def with_files_beside(values: Mapping[str, Any], folder: Path, place: str) -> dict[str, Any]:
    """Returns a file's settings with the full path of each argument that names a file from its `folder`.

    The user's code would look for that from the working folder. A bare word is never taken for a file.
    """

    def locate(names: Names, leaf: Any) -> Any:
        is_argument = names[0].startswith(ARGUMENT_KEYS) and isinstance(leaf, str)
        is_path = is_argument and re.search(r"\w[./]|[./]\w", leaf)
        if not (is_path and os.path.exists(folder / leaf)):  # noqa: PTH110 (Path.exists raises on an overlong name)
            return leaf
        if not Path(leaf).exists():
            return str((folder / leaf).absolute())
        if not Path(leaf).samefile(folder / leaf):
            raise InputError(
                f"{place}: {names[0]}: {leaf} exists both beside this file and in the working folder. "
                "Give the full path of the one that you mean."
            )
        return leaf

    return {key: map_leaves(locate, value, (key,)) for key, value in values.items()}


def resolved(values: Mapping[str, Any], places: Mapping[str, str]) -> tuple[dict[str, Any], References]:
    """Returns storable values with the references that are left in them read from the environment, and those."""
    references: References = {}

    def resolve(names: Names, leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        key = names[0]
        place = places.get(key, "config")
        text = expanded(leaf, names, place)
        if text == leaf:
            return leaf
        if key in PATH_KEYS:
            _check_location(key, text, f"{place}: {key}")
        if key in LOCATION_KEYS:
            text = _absolute_location(key, text, Path())
        references[own_name(names), text] = leaf
        return text

    return {key: map_leaves(resolve, value, (key,)) for key, value in values.items()}, references


def _storable(key: str, value: Any, folder: Path, place: str) -> Any:
    if key in LOCATION_KEYS:
        if isinstance(value, list):
            return [_location(key, location, folder, place) for location in value]
        return _location(key, value, folder, place)

    name_code = functools.partial(_code_reference, key=key, folder=folder, place=place)
    if key == WRAPPERS and value is not None:
        return map_wrappers(name_code, value if isinstance(value, list) else [value])
    if key == "env.id" and isinstance(value, str):
        return name_code(value) if ".py:" in value else portable_id(value, place)
    if key in CODE_KEYS:
        return name_code(value)
    return value


def _location(key: str, location: Any, folder: Path, place: str) -> Any:
    """Returns a checked and absolute path or URL. Of one with references, that is left to `resolved`."""
    text = str(location)
    if key != "actors.python" and not REFERENCE.search(text):
        _check_location(key, text, place)
    return location if REFERENCE.match(text) else _absolute_location(key, location, folder)


def _absolute_location(key: str, location: Any, folder: Path) -> Any:
    is_keyword = key == "tracking.uri" and (location == "offline" or str(location).startswith("databricks"))
    is_on_search_path = key == "actors.python" and "/" not in str(location)
    return location if is_keyword or is_on_search_path else _absolute(location, folder)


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
    return ":" in REFERENCE.sub("", location).partition("/")[0]


def _absolute(path: Any, folder: Path) -> Any:
    """Returns a path as seen from `folder`, or from the working folder if it exists only there.

    A URL stays as it is, and so does anything that is not a path, which validation will refuse.
    """
    if not isinstance(path, str) or not path or _has_scheme(path):
        return path
    full_path = Path(path).expanduser()
    # Unlike `Path.resolve`, `abspath` leaves symbolic links as they are.
    from_folder = os.path.abspath(folder / full_path)  # noqa: PTH100
    from_working_folder = os.path.abspath(full_path)  # noqa: PTH100
    if not _matches_a_file(from_folder) and _matches_a_file(from_working_folder):
        return from_working_folder
    return from_folder


def _matches_a_file(pattern: str) -> bool:
    return os.path.exists(pattern) or any(glob.iglob(pattern))  # noqa: PTH110, PTH207
