"""Turns a class or function into the text by which a config names code.

What no other process could import, such as a notebook's class, is pickled into a Python file of its own. From
then on it is ordinary code: actors load it, the run keeps a copy, and using that copy needs `--trust-code`.

A pickle takes along the globals that the code uses. So the file is private, and a key or a password among them is left
out of it: this process puts that in its environment, where the file reads it.
"""

import base64
import copy
import hashlib
import inspect
import io
import os
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from hvd_rl.atomic import staged
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.config.secrets import VARIABLE_PREFIX
from hvd_rl.errors import InputError
from hvd_rl.masking import MASK, is_secret, name_words, remember_secret, replace_inner_secrets

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

# Ids with these entry points are known to a new interpreter too.
_BUNDLED_ENTRY_POINTS = ("hvd_rl.", "ale_py", "minatar", "minigrid")
# Runs keep a copy of this file, so its text is a stored format.
_FILE_TEMPLATE = '''"""Written by hvd_rl from an object of a running program, with the digest {digest}."""
# hvd_rl: pickled below
import base64
import io
import os
import pickle
import sys

if sys.version_info[:2] != {version}:
    raise ImportError("it was defined under Python {version[0]}.{version[1]}, and runs under no other")


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, variable):
        if variable not in os.environ:
            raise ImportError("it uses a secret, which was not stored. Set the environment variable " + variable)
        return os.environ[variable]


{name}, _specs = _Unpickler(io.BytesIO(base64.b64decode("""
{data}
"""))).load()
for _spec in _specs:
    sys.modules["gymnasium"].registry.setdefault(_spec.id, _spec)
'''
_SHORTEST_VARIABLE = 8  # of those whose value marks a text as a secret

_exported: dict[str, str] = {}  # the secrets that this process has put in its environment


def reference_to(code: Any, place: str) -> str:
    """Returns `module:name` for code that another process can import, and otherwise `file.py:name`."""
    module = getattr(code, "__module__", None) or ""
    name = getattr(code, "__name__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is code
    if is_importable:
        return f"{module}:{name}"
    variable = _variable_name(code)
    return f"{_write_pickled_file(code, variable, place)}:{variable}"


def portable_id(name: str, place: str) -> str:
    """Returns an env id as actors need it. One that this program registered gets a file that registers it again."""
    if _local_registration(name) is None:
        return name
    return f"{_write_pickled_file(name, '_id', place)}:{name}"


def resolve_main(value: Any) -> Any:
    """Returns the object that `__main__:name` stands for. Any other value is returned as it is."""
    if isinstance(value, str) and value.startswith("__main__:"):
        return getattr(sys.modules["__main__"], value.removeprefix("__main__:"), value)
    return value


def _variable_name(code: Any) -> str:
    """Returns the name that a class, function, `functools.partial` or callable object gets in its file."""
    unwrapped = getattr(code, "func", code)
    name = getattr(unwrapped, "__name__", type(code).__name__)
    return name if name.isidentifier() else "function"  # a lambda's is "<lambda>"


def _local_registration(env_id: str) -> "EnvSpec | None":
    """Returns the registration of an env id that this process knows and a new interpreter would not, or else None."""
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium is None:
        return None
    spec = getattr(gymnasium, "registry", {}).get(env_id)
    if spec is None or str(spec.entry_point).startswith(_BUNDLED_ENTRY_POINTS):
        return None
    comes_with_gymnasium = f'"{env_id}"' in inspect.getsource(gymnasium.envs)
    if comes_with_gymnasium:
        return None
    spec = copy.copy(spec)
    spec.entry_point = resolve_main(spec.entry_point)
    spec.vector_entry_point = resolve_main(spec.vector_entry_point)
    return spec


def _mentioned_registrations(value: object) -> "list[EnvSpec]":
    """Returns the local registration of each env id that occurs as text anywhere in `value` or its code."""
    pickler = _DigestPickler(io.BytesIO(), {})
    pickler.dump(value)
    specs = [_local_registration(text) for text in sorted(pickler.texts)]
    return [spec for spec in specs if spec is not None]


def _write_pickled_file(value: object, variable: str, place: str) -> Path:
    """Writes a Python file that defines `variable` as `value`, and returns its path.

    The file also registers the env ids that `value` mentions, so that `gymnasium.make` finds them. Its path is the
    same in every run of the same program, so that such a run can resume.
    """
    try:
        contents = (value, _mentioned_registrations(value))
        secrets = _export_secrets(contents)
        pickled = _pickle_with(_UntrackedPickler, contents, secrets)
        outline = _pickle_with(_DigestPickler, contents, secrets)
    except Exception as error:
        raise InputError(
            f"{place}: it uses something that cannot be sent to another process ({error}). "
            "Open files, connections and the like inside it, not beside it."
        ) from None
    version = tuple(sys.version_info[:2])
    digest = hashlib.sha256(repr(version).encode() + outline).hexdigest()[:16]
    file = cache_folder().absolute() / "objects" / digest / "from_python.py"
    if not file.exists() or file.stat().st_mode & 0o077:
        data = base64.encodebytes(pickled).decode().strip()
        text = _FILE_TEMPLATE.format(digest=digest, version=version, data=data, name=variable)
        with staged(file) as draft:
            draft.touch(0o600)
            draft.write_text(text, "utf-8")
    return file


def _export_secrets(value: object) -> dict[str, str]:
    """Puts the secrets that pickling `value` would write into the environment, and returns each one's variable."""
    finder = _SecretFinder(io.BytesIO(), {})
    finder.dump(value)
    variables = {}
    for secret, variable in finder.found.items():
        if variable.startswith(VARIABLE_PREFIX):
            while _exported.setdefault(variable, secret) != secret:  # other code has another of that name
                variable += "_"
            os.environ[variable] = secret
        remember_secret(secret)
        variables[secret] = variable
    return variables


def _pickle_with(pickler_class: "type[_UntrackedPickler]", value: object, secrets: dict[str, str]) -> bytes:
    stream = io.BytesIO()
    pickler_class(stream, secrets).dump(value)
    return stream.getvalue()


class _UntrackedPickler(cloudpickle.Pickler):
    """Pickles each of `secrets` as the name of its variable, and classes without cloudpickle's random tracking id.

    With that id, loading a class in this process would overwrite the methods of the original.
    """

    def __init__(self, stream: io.BytesIO, secrets: dict[str, str]) -> None:
        super().__init__(stream)
        self.secrets = secrets

    def persistent_id(self, value: Any) -> Any:
        return self.secrets.get(value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        is_class_by_value = isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2
        if not is_class_by_value:
            return reduced
        make_class, arguments, *state = reduced
        *definition, _tracking_id, _extra = arguments  # private to cloudpickle
        return make_class, (*definition, None, None), *state


class _SecretFinder(_UntrackedPickler):
    """Notes the texts that are secrets, by the name that holds one, by its looks or by a variable with its value."""

    def __init__(self, stream: io.BytesIO, secrets: dict[str, str]) -> None:
        super().__init__(stream, secrets)
        self.found: dict[str, str] = {}  # the variable for each
        self._in_environment = {
            value: name
            for name, value in sorted(os.environ.items())
            if len(value) >= _SHORTEST_VARIABLE and is_secret(name, value) and name not in ("PWD", *_exported)
        }

    def persistent_id(self, value: Any) -> None:
        for name, text in _named_values(value):
            if type(text) is str and "\0" not in text and name != "__doc__":
                self._note(name, text)

    def _note(self, name: str, text: str) -> None:
        if text in self._in_environment:
            self.found.setdefault(text, self._in_environment[text])
            return
        holds_variable = any(secret in text for secret in self._in_environment)
        has_inner_secret = name and replace_inner_secrets(text, lambda *_: MASK) != text
        if holds_variable or has_inner_secret or is_secret(name, text):
            self.found.setdefault(text, VARIABLE_PREFIX + (name_words(name).upper() or "SECRET"))


def _named_values(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the values that an object holds under a name, such as a function's defaults, and then the object."""
    if type(value) is dict:  # globals, attributes and keyword arguments are all pickled as dicts
        yield from ((name, item) for name, item in value.items() if isinstance(name, str))
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        parameters = code.co_varnames[: code.co_argcount]
        yield from zip(reversed(parameters), reversed(value.__defaults__ or ()), strict=False)
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                yield name, cell.cell_contents
    yield "", value


class _DigestPickler(_UntrackedPickler):
    """Writes bytes that are only for hashing, and leave out what differs between two runs of the same program."""

    def __init__(self, stream: io.BytesIO, secrets: dict[str, str]) -> None:
        super().__init__(stream, secrets)
        self.texts: set[str] = set()  # every string that it has met

    def persistent_id(self, value: Any) -> Any:
        """Returns what is written in place of `value`, or None to pickle it as usual."""
        if isinstance(value, str):  # pickle shares equal strings only if they happen to be one object
            self.texts.add(value)
            return int.from_bytes(self.secrets.get(value, value).encode(errors="backslashreplace"))
        if type(value) in (set, frozenset):  # their order depends on the process's hash seed
            return sorted(_pickle_with(_DigestPickler, member, self.secrets).hex() for member in value)
        if isinstance(value, types.CodeType):  # without its file name and line numbers
            return [value.co_code.hex(), list(value.co_consts), list(value.co_names), list(value.co_varnames)]
        if type(value) is list and all(isinstance(member, types.ModuleType) for member in value):
            return 0  # the submodules that happen to be imported
        if type(value) is dict and value.get("__name__") == "__main__" and "__package__" in value:
            return 0  # the script's globals that say where it lies
        return None
