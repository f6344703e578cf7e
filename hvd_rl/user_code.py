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

_folders: set[str] = set()  # that were put on the path for the sake of a file


def own_search_path() -> list[str]:
    """`sys.path` as the program has it, for a process that loads its plug-ins anew."""
    return [folder for folder in sys.path if folder and folder not in _folders]


def load_callable(reference: str, key: str) -> Callable[..., Any]:
    """`key` is the config key that holds the reference, for messages."""
    source, _, name = reference.rpartition(":")
    module = load_module(source, key)
    found = getattr(module, name, None)
    if not callable(found):
        raise InputError(f"{key}: {source} has no function or class {name}.{suggestion(name, dir(module))}")
    return found


def load_module(source: str, key: str) -> ModuleType:
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key}: there is no file {source}.")
    try:
        if source.endswith(".py"):
            return _load_file(Path(source))
        _search_last(Path.cwd())  # as `python -m` would; a console script does not look there by itself
        return importlib.import_module(source)
    except Exception as error:
        raise InputError(f"{key}: importing {source} failed: {describe_exception(error)}") from None


def describe_exception(error: BaseException) -> str:
    """An exception from the user's code on one line, with the place that raised it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(part in frame.filename for part in ("importlib", "site-packages", "/hvd_rl/"))
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _load_file(file: Path) -> ModuleType:
    file = file.resolve()
    version = f"{file.stem}_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:8]}"
    _turn_to(file.parent)
    if version not in sys.modules:
        # Under its own name, a process that it spawns can import it too.
        name = file.stem if _would_import(file) else version
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        sys.modules[version] = module
    return sys.modules[version]


def _turn_to(folder: Path) -> None:
    """A file may import its neighbours, and must not get another project's of the same name."""
    if str(folder) not in sys.path:
        _folders.add(str(folder))
    _search_last(folder)
    others = _folders - {str(folder)}
    sys.path.sort(key=lambda entry: entry in others)
    for name in {found.name for found in pkgutil.iter_modules([str(folder)])} & sys.modules.keys():
        origin = Path(getattr(sys.modules[name], "__file__", None) or "/")
        if str(origin.parent.parent if origin.stem == "__init__" else origin.parent) in others:
            for loaded in [known for known in sys.modules if known.partition(".")[0] == name]:
                del sys.modules[loaded]


def _would_import(file: Path) -> bool:
    """Whether importing its name would run this file, and not find another module or an earlier version."""
    if "." in file.stem or file.stem in sys.modules:
        return False
    found = importlib.util.find_spec(file.stem)
    return found is not None and found.origin is not None and Path(found.origin).resolve() == file


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
