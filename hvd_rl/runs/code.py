"""The user's code that a config names: its digest, the run's copy of it, and loading from that copy.

A reference to code has the form `file.py:name` or `module:name`. The copies lie in `RUN/code/DIGEST`.
"""

import ast
import contextlib
import hashlib
import os
import re
import stat
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from hvd_rl.atomic import drafted, write_whole
from hvd_rl.config.keys import CODE_KEYS
from hvd_rl.config.settings import Config
from hvd_rl.masking import MASK, is_secret

CODE_FOLDER = "code"
_INSTALLED_FOLDERS = ("site-packages", "dist-packages")
_MODULE_NAME = re.compile(r"\w{1,100}(\.[\w*]{1,100})*")
_ENTRY_POINT = re.compile(r"(?P<module>[\w.]+):[\w./-]+")
_PICKLE_MARK = b"\n# hvd_rl: pickled below\n"  # which `config/objects.py` writes

_last_read: dict[str, bytes] = {}  # what this process last read of each file, by its real path


class Code(NamedTuple):
    """A file of the user's, and those that it imports from the folder that it is found in."""

    files: dict[str, bytes]  # by their paths in that folder
    private: frozenset[str] = frozenset()  # those that not everybody may read

    @property
    def digest(self) -> str:
        """Tells this version of the code from others. Runs store it, so it must never be computed another way."""
        texts = sorted((name, _significant_part(data)) for name, data in self.files.items())
        return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]

    @property
    def meaning(self) -> str:
        """A digest that stays the same when only comments, docstrings, layout or a secret are edited."""
        texts = sorted((name, _statements(data)) for name, data in self.files.items())
        return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]


def _statements(data: bytes) -> str:
    """Returns a file's code in one layout, without docstrings and secrets."""
    if _PICKLE_MARK in data:
        return repr(_significant_part(data))
    try:
        tree = ast.parse(data)
    except (SyntaxError, ValueError):  # importing it will report these
        return repr(data)
    for node in ast.walk(tree):
        match node:
            case ast.Module() | ast.ClassDef() | ast.FunctionDef() if ast.get_docstring(node) is not None:
                del node.body[0]
            case (
                ast.Assign(targets=[ast.Name(name)], value=ast.Constant() as constant)
                | ast.AnnAssign(target=ast.Name(name), value=ast.Constant() as constant)
                | ast.keyword(arg=str(name), value=ast.Constant() as constant)
            ) if is_secret(name, constant.value):
                constant.value = MASK
    return ast.dump(tree)


def _significant_part(data: bytes) -> bytes:
    """Returns a file with Unix line ends, and without its pickle, if it has one.

    The bytes of a pickle vary from one process to the next, so the lines above it hold its digest.
    """
    text, _, _ = data.replace(b"\r\n", b"\n").partition(_PICKLE_MARK)
    return text


# Reading


def named_code(config: Config) -> dict[str, Code]:
    """Returns the user's code, by the key that names it."""
    code_by_key = {}
    for key in (*CODE_KEYS, "env.id", *config.wrapper_keys):
        reference = config.value(key) or ""
        code = read_code(reference) if ":" in reference else None
        if code:
            code_by_key[key] = code
    return code_by_key


def digests(code_by_key: Mapping[str, Code]) -> dict[str, str]:
    return {key: code.digest for key, code in code_by_key.items()}


def changed_keys(stored_digests: Mapping[str, str], code_by_key: Mapping[str, Code]) -> list[str]:
    """Returns the keys whose code has another digest now. Code that is gone does not count as changed."""
    return [
        key
        for key, digest in stored_digests.items()
        if key in code_by_key and code_by_key[key].digest != digest
    ]


def read_code(reference: str) -> Code | None:
    """Returns the code that a reference names, without running it.

    Returns None if it is missing, or belongs to an installed package.
    """
    source, _, _ = reference.rpartition(":")
    if source.endswith(".py"):
        file = Path(source).resolve()
        root = file.parent
        files = _read_with_imports(root, [file])
        if files:  # a link may have another name than its file
            files.setdefault(Path(source).name, files[file.name])
    else:
        folder = _folder_with_module(source)
        if folder is None or _is_installed(folder):
            return None
        root = folder
        files = _read_with_imports(root, _module_files(root, source))
    _forget_outdated_modules({os.path.realpath(root / name): data for name, data in files.items()})
    private = frozenset(name for name in files if _is_private(root, Path(name)))
    return Code(files, private) if files else None


def _is_private(root: Path, name: Path) -> bool:
    """Returns whether the file, or a package's folder that it lies in, is closed to other users."""
    paths = [root / part for part in (name, *name.parents[:-1])]
    return any(path.exists() and not path.stat().st_mode & stat.S_IROTH for path in paths)


def _folder_with_module(module: str) -> Path | None:
    """Returns the folder from which the module would be imported: one on `sys.path`, or the working directory."""
    for entry in [*sys.path, ""]:
        folder = Path(entry).absolute()
        if _module_files(folder, module):
            return folder
    return None


def _is_installed(folder: Path) -> bool:
    return folder.name in _INSTALLED_FOLDERS or folder.is_relative_to(sysconfig.get_path("stdlib"))


def _read_with_imports(root: Path, first_files: list[Path]) -> dict[str, bytes]:
    """Returns these files and all that they import from `root`, directly or not, by their paths in `root`."""
    files: dict[str, bytes] = {}
    unread = list(first_files)
    while unread:
        file = unread.pop()
        name = file.relative_to(root)
        if str(name) in files or not file.is_file():
            continue
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # importing it will report these
            source = file.read_bytes()
            files[str(name)] = source
            modules = _imported_modules(source, package=name.parent.parts)
            unread += [imported for module in modules for imported in _module_files(root, module)]
    return files


def _module_files(root: Path, module: str) -> list[Path]:
    """Returns the files that importing a module from `root` runs, with those of the packages above it."""
    parts = module.split(".")
    if not _MODULE_NAME.fullmatch(module) or parts[0] in ("__main__", "hvd_rl"):
        return []
    candidates = []
    for depth in range(1, len(parts) + 1):
        path = root.joinpath(*parts[:depth])
        candidates += [path / "__init__.py", Path(f"{path}.py")]
    return [file for file in candidates if file.is_file()]


def _imported_modules(source: bytes, package: tuple[str, ...]) -> Iterator[str]:
    """Yields the names that a file of `package` may import. Some may turn out not to be modules.

    Besides import statements, it follows `import_module("name")`, and texts such as Gymnasium's `module:Class`.
    """
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # One leading dot is the package itself, and each further dot goes up by one.
            parents = list(package[: len(package) + 1 - node.level]) if node.level else []
            if node.module:
                parents.append(node.module)
            yield from (".".join([*parents, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module") and node.args:
            yield ast.unparse(node.args[0]).strip("'")
        elif isinstance(node, ast.Constant):
            entry_point = _ENTRY_POINT.fullmatch(str(node.value))
            if entry_point:
                yield entry_point["module"]


def _forget_outdated_modules(files: dict[str, bytes]) -> None:
    """Unloads the modules of these files, which are given by real path, if any has changed since it was last read.

    Otherwise, after an edit, a notebook would go on running the old modules under the new digest.
    """
    has_changed = any(_last_read.get(path, data) != data for path, data in files.items())
    if has_changed:
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")  # an attribute would wake a lazy module
            if name != "__main__" and isinstance(file, str) and os.path.realpath(file) in files:
                del sys.modules[name]
    _last_read.update(files)


# The run's copy


def keep_copy(run: Path, code: Code) -> None:
    """Copies the code into the run folder.

    Each version has a folder of its own, since the best policy may be older than the latest code. Only its owner can
    read the copy of a private file, and so the mirror leaves it out.
    """
    folder = run / CODE_FOLDER / code.digest
    if folder.exists():  # it may have come from the mirror, or its source may have been closed since
        _copy_files(folder, code)
        return
    folder.parent.mkdir(exist_ok=True)
    with drafted(folder) as draft:
        _copy_files(draft, code)


def _copy_files(folder: Path, code: Code) -> None:
    for name, data in code.files.items():
        file = folder / name
        is_private = name in code.private
        if is_private or not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, data, private=is_private)


def is_private_copy(run: Path, name: str) -> bool:
    """Returns whether a file of the run is a copy of code that only its owner may read."""
    return Path(name).parts[0] == CODE_FOLDER and not (run / name).stat().st_mode & 0o077


def reference_in_copy(copy: Path, reference: str) -> str:
    """Returns the reference to the same code in a run's copy.

    A reference to a module stays as it is. If that module is gone, the copy is added to `sys.path` for good.
    """
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        return f"{copy / Path(source).name}:{name}"
    if not read_code(reference):
        sys.path.append(str(copy))
    return reference


@contextlib.contextmanager
def importing_from_copies(copies: list[Path]) -> Iterator[None]:
    """Makes imports find these copies instead of today's versions of their modules, even if those are loaded."""
    top_level_names = {path.stem for copy in copies for path in copy.iterdir()}
    todays_modules = _unload_modules(top_level_names)
    sys.path[:0] = [str(copy) for copy in copies]
    try:
        yield
    finally:
        for copy in copies:
            sys.path.remove(str(copy))
        _unload_modules(top_level_names)
        sys.modules.update(todays_modules)


def _unload_modules(top_level_names: set[str]) -> dict[str, ModuleType]:
    """Takes these modules and their submodules out of `sys.modules`, and returns them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in top_level_names]
    return {name: sys.modules.pop(name) for name in names}
