"""Loads the code that a config names as `module:callable` or `file.py:callable`."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hvd_rl.errors import InputError, suggestion

_LIBRARY_PATH_PARTS = ("importlib", "site-packages", "/hvd_rl/")
_added_folders: set[str] = set()  # put on `sys.path` so that a user's file can import its neighbours


def program_search_path() -> list[str]:
    """Returns `sys.path` without the folders that loading files has added, for a process that loads them anew."""
    return [folder for folder in sys.path if folder and folder not in _added_folders]


def load_callable(reference: str, key: str) -> Callable[..., Any]:
    """Returns the function or class that `reference` names. Errors name `key`, the config key that holds it."""
    source, _, name = reference.rpartition(":")
    module = load_module(source, key)
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{key}: {source} has no function or class {name}.{suggestion(name, dir(module))}")
    return function


def load_module(source: str, key: str) -> ModuleType:
    """Imports a module by its name, or a file by its path. Errors name `key`, the config key that holds it."""
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"{key}: there is no file {source}.")
    try:
        if is_file:
            return _load_file(Path(source))
        _append_to_path(Path.cwd())  # as `python -m` would; a console script does not look there by itself
        return importlib.import_module(source)
    except Exception as error:
        raise InputError(f"{key}: importing {source} failed: {describe_exception(error)}") from None


def describe_exception(error: BaseException) -> str:
    """Returns an exception's type and text, with the last place in the user's code that it passed through."""
    user_frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(part in frame.filename for part in _LIBRARY_PATH_PARTS)
    ]
    place = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _load_file(file: Path) -> ModuleType:
    """Runs a file as a module, once for each version of its contents."""
    file = file.resolve()
    digest = hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:8]
    versioned_name = f"{file.stem}_{digest}"
    _prefer_modules_in(file.parent)
    if versioned_name not in sys.modules:
        # Under the file's plain name, a process that it spawns can import it too.
        name = file.stem if _is_importable_by_name(file) else versioned_name
        sys.modules[versioned_name] = _run_as_module(file, name)
    return sys.modules[versioned_name]


def _run_as_module(file: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _prefer_modules_in(folder: Path) -> None:
    """Lets a file import its neighbours in `folder`, and not modules of the same name from a project loaded earlier."""
    if str(folder) not in sys.path:
        _added_folders.add(str(folder))
    _append_to_path(folder)
    other_projects = _added_folders - {str(folder)}
    sys.path.sort(key=lambda entry: entry in other_projects)  # moves them to the end
    neighbours = {module.name for module in pkgutil.iter_modules([str(folder)])}
    for name in neighbours & sys.modules.keys():
        if str(_imported_from(sys.modules[name])) in other_projects:
            _forget_package(name)


def _imported_from(module: ModuleType) -> Path:
    """Returns the folder on the search path in which a top-level module or package was found."""
    file = Path(getattr(module, "__file__", None) or "/")
    is_package = file.stem == "__init__"
    return file.parent.parent if is_package else file.parent


def _forget_package(package: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]


def _is_importable_by_name(file: Path) -> bool:
    """Returns whether importing the file's name would run it, and not find another module or an earlier version."""
    if "." in file.stem or file.stem in sys.modules:
        return False
    spec = importlib.util.find_spec(file.stem)
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file


def _append_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
