"""Carries a config's arguments to the user's code, with the types that the code declares."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from hvd_rl.errors import InputError

# JSON and YAML have no tuples and no paths, so each is written as a mapping with one of these as its only key.
_TUPLE = "$tuple"
_PATH = "$path"
_FLAG_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
# An annotation of one type, which may be optional and have parameters, as `tuple[int, int] | None` does.
_ONE_TYPE = re.compile(
    r"(?:typing\.)?(?:Optional\[)?(?:typing\.)?(?P<name>\w+)(?:\[[^|]*\])?\]?(?: \| None)?"
)


def as_typed_json(value: Any) -> Any:
    """Returns arguments as JSON values, from which `from_typed_json` gets their tuples and paths back."""
    if isinstance(value, dict):
        return {name: as_typed_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_typed_json(item) for item in value]
    if isinstance(value, tuple):
        return {_TUPLE: [as_typed_json(item) for item in value]}
    return {_PATH: str(value)} if isinstance(value, PurePath) else value


def from_typed_json(value: Any) -> Any:
    """Returns the arguments that `as_typed_json` made this of."""
    if isinstance(value, list):
        return [from_typed_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_TUPLE} and isinstance(value[_TUPLE], list):
        return tuple(from_typed_json(value[_TUPLE]))
    if value.keys() == {_PATH} and isinstance(value[_PATH], str):
        return Path(value[_PATH])
    return {name: from_typed_json(item) for name, item in value.items()}


def as_plain_json(value: Any) -> Any:
    """Returns arguments with lists for their tuples and texts for their paths, to compare or to show."""
    if isinstance(value, dict):
        return {name: as_plain_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_json(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value


class _NegativeWord(str):
    """A word such as `no`, for code that does not declare whether it takes a text or a flag. It serves as a text."""

    def __bool__(self) -> bool:
        raise InputError(
            f"the argument `{self}` is a text, which Python takes for true. If it is a flag, write false unquoted. "
            "If it is a text, compare it with something, or annotate its parameter as str"
        )


def as_declared(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments in the types that the function's annotations, or else its defaults, show.

    To YAML 1.2 and to `${env:NAME}`, `no`, `-inf` and `(8, 8)` are texts, and Python would take `no` for true. Where
    no signature tells, as under `**kwargs` or inside a dict, such a word stays a text, and testing its truth raises.
    """
    parameters = _parameters_of(function)
    return {name: _as_declared(value, parameters.get(name)) for name, value in kwargs.items()}


def lost_texts(function: Callable[..., Any], kwargs: Mapping[str, Any], key: str) -> Iterator[str]:
    """Yields a problem for each number whose parameter takes a text: `3.10` or `01234` has lost its spelling."""
    for name, parameter in _parameters_of(function).items():
        value = kwargs.get(name)
        # Beside a default such as "auto", a number may be meant.
        is_word = isinstance(parameter.default, str) and re.search("[A-Za-z]", parameter.default)
        takes_text = _annotated_type(parameter) == "str" or (_type_of(parameter) == "str" and not is_word)
        if takes_text and type(value) in (int, float):
            yield (
                f"its parameter `{name}` takes a text, and {key} gives it the number {value}. Put the value in "
                f"quotes, which on a command line need quotes around them: \"{name}='...'\"."
            )


def _parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # it has no signature
        return {}


def _annotated_type(parameter: inspect.Parameter) -> str | None:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return None
    one_type = _ONE_TYPE.fullmatch(annotation.__name__ if type(annotation) is type else str(annotation))
    return one_type["name"].lower() if one_type else None


def _type_of(parameter: inspect.Parameter) -> str | None:
    if parameter.annotation is parameter.empty:
        return type(parameter.default).__name__
    return _annotated_type(parameter)


def _as_declared(value: Any, parameter: inspect.Parameter | None) -> Any:
    if parameter is not None:
        if isinstance(value, float) and value.is_integer() and _annotated_type(parameter) == "int":
            return int(value)
        if isinstance(value, str):
            with suppress(KeyError, ValueError, SyntaxError):
                return _parsed(value, _type_of(parameter))
    return _with_negative_words(value)


def _parsed(text: str, type_name: str | None) -> Any:
    """Returns the value of that type which the text spells. Raises if it spells none."""
    match type_name:
        case "str":
            return text
        case "bool":
            return _FLAG_WORDS[text.lower()]
        case "float":
            return float(text)
        case "int":
            return int(text)
        case "tuple" | "list" if isinstance(items := ast.literal_eval(text), tuple | list):
            return tuple(items) if type_name == "tuple" else list(items)
    raise ValueError(text)


def _with_negative_words(value: Any) -> Any:
    """Returns the value with each word such as `no` marked. One that has none is returned as it is, not copied."""
    if isinstance(value, str):
        is_negative = _FLAG_WORDS.get(value.lower()) is False and value != "NO"  # That is Norway.
        return _NegativeWord(value) if is_negative else value
    if type(value) not in (dict, list, tuple):
        return value
    items = list(value.values() if type(value) is dict else value)
    marked = list(map(_with_negative_words, items))
    if all(new is old for new, old in zip(marked, items, strict=True)):
        return value
    return dict(zip(value, marked, strict=True)) if type(value) is dict else type(value)(marked)
