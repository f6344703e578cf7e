"""Reads the value of one of SageMaker's hyper-parameters.

The SDK sends Python's `str` of each value, and the toolkit decodes those that happen to be JSON. An override is YAML,
which would read `(4, 5)` as the two texts `(4` and `5)`.
"""

import ast
import json
import math
import re

from hvd_rl.arguments import as_typed_json
from hvd_rl.config.keys import ARGUMENT_KEYS, WRAPPERS
from hvd_rl.errors import InputError

_CONSTANTS = {"None": None, "True": True, "False": False, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
# What Python prints for an object, where YAML of the user's is unlikely to have it: NumPy's scalars anywhere, and
# after a quoted key any `PosixPath(...)` or `<Colour.RED: 1>`.
_OBJECT = re.compile(r"\b(?P<numpy>np\.(\w+(?=\()|True_|False_))|'': [\[(]*(?P<other>[\w.]+(?=\()|<[^>]*>)")


def as_override_text(name: str, value: object) -> str:
    """Returns what would follow `name=` on a command line. Raises InputError for a value that is no plain data."""
    if not isinstance(value, str):
        return _as_yaml(name, value)
    if value in _CONSTANTS:
        return _as_yaml(name, _CONSTANTS[value])
    if not value.startswith(("{", "[", "(")):
        return value
    try:
        literal = ast.literal_eval(_FloatNames().visit(ast.parse(value, mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        literal = None
    if isinstance(literal, dict | list | tuple | set):
        return _as_yaml(name, _with_marked_tuples(name, literal))
    if python_object := _OBJECT.search(_QUOTED.sub("''", value)):
        raise _not_plain_data(name, python_object["numpy"] or python_object["other"])
    return value  # it was written as YAML, or is a text


class _FloatNames(ast.NodeTransformer):
    """Python prints these two floats as names, which are no literals."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def _with_marked_tuples(name: str, value: object) -> object:
    """The user's code gets a tuple as a tuple, which YAML can say only in the form that a run stores."""
    if name == WRAPPERS and isinstance(value, tuple):
        value = list(value)
    return as_typed_json(value) if name.startswith(ARGUMENT_KEYS) else value


def _as_yaml(name: str, value: object) -> str:
    """Returns the value on one line. JSON would turn a mapping's numbered keys into texts, and has no infinity."""
    if isinstance(value, dict):
        if any(isinstance(key, tuple) for key in value):
            raise _not_plain_data(name, "a dict with tuples as its keys")
        pairs = (f"{_as_yaml(name, key)}: {_as_yaml(name, item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_as_yaml(name, item) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", ".inf").replace("nan", ".nan")
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value, ensure_ascii=False)
    raise _not_plain_data(name, type(value).__name__)


def _not_plain_data(name: str, kind: str) -> InputError:
    return InputError(
        f"hyper-parameters: {name}: holds a Python object, {kind}, that cannot be rebuilt from what SageMaker sends. "
        "Give plain numbers, texts, lists and dicts."
    )
