"""Turns a class or function into the text by which a config names code.

What no other process could import, such as a notebook's class, is pickled into a Python file of its own. From
then on it is ordinary code: actors load it, the run keeps a copy, and using that copy needs `--trust-code`.
"""

import base64
import copy
import hashlib
import inspect
import io
import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from hvd_rl.atomic import staged
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.errors import InputError

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

# Ids with these entry points are known to a new interpreter too.
_BUNDLED_ENTRY_POINTS = ("hvd_rl.", "ale_py", "minatar", "minigrid")
# Runs keep a copy of this file, so its text is a stored format.
_FILE_TEMPLATE = '''"""Written by hvd_rl from an object of a running program, with the digest {digest}."""
# hvd_rl: pickled below
import base64
import pickle
import sys

if sys.version_info[:2] != {version}:
    raise ImportError("it was defined under Python {version[0]}.{version[1]}, and runs under no other")
{name}, _specs = pickle.loads(base64.b64decode("""
{data}
"""))
for _spec in _specs:
    sys.modules["gymnasium"].registry.setdefault(_spec.id, _spec)
'''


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
    pickler = _DigestPickler(io.BytesIO())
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
        pickled = _pickle_with(_UntrackedPickler, contents)
        outline = _pickle_with(_DigestPickler, contents)
    except Exception as error:
        raise InputError(
            f"{place}: it uses something that cannot be sent to another process ({error}). "
            "Open files, connections and the like inside it, not beside it."
        ) from None
    version = tuple(sys.version_info[:2])
    digest = hashlib.sha256(repr(version).encode() + outline).hexdigest()[:16]
    file = cache_folder().absolute() / "objects" / digest / "from_python.py"
    if not file.exists():
        data = base64.encodebytes(pickled).decode().strip()
        text = _FILE_TEMPLATE.format(digest=digest, version=version, data=data, name=variable)
        with staged(file) as draft:
            draft.write_text(text, "utf-8")
    return file


def _pickle_with(pickler_class: type[cloudpickle.Pickler], value: object) -> bytes:
    stream = io.BytesIO()
    pickler_class(stream).dump(value)
    return stream.getvalue()


class _UntrackedPickler(cloudpickle.Pickler):
    """Pickles classes without the random tracking id that cloudpickle gives them.

    With that id, loading a class in this process would overwrite the methods of the original.
    """

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        is_class_by_value = isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2
        if not is_class_by_value:
            return reduced
        make_class, arguments, *state = reduced
        *definition, _tracking_id, _extra = arguments  # private to cloudpickle
        return make_class, (*definition, None, None), *state


class _DigestPickler(_UntrackedPickler):
    """Writes bytes that are only for hashing, and leave out what differs between two runs of the same program."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.texts: set[str] = set()  # every string that it has met

    def persistent_id(self, value: Any) -> Any:
        """Returns what is written in place of `value`, or None to pickle it as usual."""
        if isinstance(value, str):  # pickle shares equal strings only if they happen to be one object
            self.texts.add(value)
            return int.from_bytes(value.encode(errors="backslashreplace"))
        if type(value) in (set, frozenset):  # their order depends on the process's hash seed
            return sorted(_pickle_with(_DigestPickler, member).hex() for member in value)
        if isinstance(value, types.CodeType):  # without its file name and line numbers
            return [value.co_code.hex(), list(value.co_consts), list(value.co_names), list(value.co_varnames)]
        if type(value) is list and all(isinstance(member, types.ModuleType) for member in value):
            return 0  # the submodules that happen to be imported
        if type(value) is dict and value.get("__name__") == "__main__" and "__package__" in value:
            return 0  # the script's globals that say where it lies
        return None
