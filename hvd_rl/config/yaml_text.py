"""Reads YAML as people type and save it, within limits, and writes it so that it reads back the same.

Each class here replaces one stage of ruamel.yaml.
"""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, AliasEvent, MappingNode, ScalarNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from hvd_rl.config.keys import MAX_DEPTH
from hvd_rl.config.text_files import encoding_of
from hvd_rl.errors import InputError
from hvd_rl.masking import REFERENCE

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 20_000  # with aliases expanded
_MAX_PROBLEM_CHARACTERS = 200
_NO_BREAK_SPACE = "\xa0"
# The look-behind makes a long run of blanks take linear time.
_TRAILING_BLANKS = re.compile(r"(?<![ \t])[ \t]+$", re.MULTILINE)

# The unquoted values by which people mean something other than YAML 1.2 does. A group's name is the type to give.
_DEPARTURES = re.compile(
    r"(?P<null>None)"
    r"|(?P<based>0x[0-9a-fA-F]+|0o[0-7]+)"
    r"|(?P<float>[-+]?\.\d[\d_]*[eE]\d+)"  # such as .5e3
    r"|(?P<str>=|\d{4}-.*|[-+]?(?:0[box]|\.?_).*)",  # dates, and codes such as 0b1 or _1
    re.ASCII,
)
# A text to YAML 1.2, and a bool to the many programs that read 1.1. A key that takes a bool takes these too.
_FLAG_WORD = re.compile(r"yes|no|on|off", re.IGNORECASE)
# While a text is parsed, these private characters stand for a reference's braces, which would end a value in `{...}`.
_HIDDEN_REFERENCE = re.compile(r"\$\ue000(\w+)\ue001")


class BasedNumber(str):
    """An unquoted `0x10` or `0o17`, which may be a number or the name of a column."""


class _Resolver(VersionedResolver):
    """Gives unquoted values their types by YAML 1.2, except for `_DEPARTURES`."""

    processing_version = (1, 2)  # whatever the file declares: in 1.1, 010 is 8 and 1:30 is 90

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_unquoted_scalar = kind is ScalarNode and implicit[0]
        departure = _DEPARTURES.fullmatch(value) if is_unquoted_scalar else None
        if departure:
            return Tag(suffix=f"tag:yaml.org,2002:{departure.lastgroup}")
        return super().resolve(kind, value, implicit)


class _Composer(Composer):
    """Enforces `MAX_DEPTH` and `MAX_VALUES` while parsing, so that a bomb of nested aliases is never expanded."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._depth = 0
        self._value_count = 0
        self._values_in_node: dict[int, int] = {}  # by the `id` of each finished node

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.parser.peek_event().start_mark
        is_alias = self.parser.check_event(AliasEvent)
        count_before = self._value_count

        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, ScalarNode):
            node.value = _HIDDEN_REFERENCE.sub(r"${env:\1}", node.value)

        if is_alias:
            # An alias to an unfinished node lies inside that node, and would expand without end.
            self._value_count += self._values_in_node.get(id(node), MAX_VALUES)
        else:
            self._value_count += 1
            self._values_in_node[id(node)] = self._value_count - count_before
        if self._value_count > MAX_VALUES:
            problem = f"more than {MAX_VALUES:,} values, counting what aliases expand to"
            raise MarkedYAMLError(problem=problem, problem_mark=mark)
        return node


class _Constructor(SafeConstructor):
    """Refuses duplicate keys in a mapping with `<<` too, where ruamel.yaml does not look for them."""

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        if node.merge:
            written_pairs = node.value[len(node.merge) :]
            self.construct_mapping(MappingNode(node.tag, written_pairs))  # raises on a duplicate


_Constructor.add_constructor("tag:yaml.org,2002:based", lambda _, node: BasedNumber(node.value))


class _Representer(SafeRepresenter):
    """Writes odd spaces and line breaks in double quotes, since only their escapes keep such text as it is."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        if not value.isprintable():
            style = '"'
        elif _FLAG_WORD.fullmatch(value):
            style = "'"
        return super().represent_scalar(tag, value, style, anchor)


def _yaml() -> YAML:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver
    yaml.Composer = _Composer
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False
    yaml.width = MAX_FILE_BYTES  # never wraps a line
    return yaml


def parse_yaml(text: str, place: str) -> Any:
    """Returns the data in a YAML text. Raises an `InputError` that begins with `place` if it is not valid."""
    try:
        return _yaml().load(REFERENCE.sub("$\ue000\\1\ue001", text))
    except MarkedYAMLError as error:
        if error.problem_mark and "\n" in text:
            place = f"{place}, line {error.problem_mark.line + 1}"
        problem, _, _ = str(error.problem).partition(" with value ")  # a duplicate key's may be a secret
        problem = problem[:_MAX_PROBLEM_CHARACTERS]
        if "'\\t'" in problem:
            problem = "YAML allows no tab here. Use spaces"
        raise InputError(f"{place}: {problem}.") from None
    except Exception as error:  # tagged values, directives and odd keys fail with Python's own errors
        lines = str(error).splitlines()
        first_line = lines[0] if lines else ""
        raise InputError(f"{place}: not valid YAML: {first_line}.") from None


def read_yaml(file: Path) -> Any:
    """Returns the data in a YAML file of any usual encoding. Raises an `InputError` if it cannot be read."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{file}: larger than 1 MiB, the limit for a config file.")
    text = data.decode(encoding_of(data), errors="replace")
    return parse_yaml(_with_plain_whitespace(text), str(file))


def _with_plain_whitespace(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Text pasted from a web page has no-break spaces, which YAML would read as part of a key or a value.
    text = text.replace(_NO_BREAK_SPACE, " ")
    return _TRAILING_BLANKS.sub("", text) + "\n"


def format_yaml(data: Any) -> str:
    """Returns the YAML text that `read_yaml` reads back as `data`."""
    stream = io.StringIO()
    _yaml().dump(data, stream)
    # A no-break space is written as its escape, or else `read_yaml` would take it for a pasted one.
    return stream.getvalue().replace(_NO_BREAK_SPACE, "\\_")
