"""Reads YAML as people type and save it, within limits; and writes it so that it reads back the same."""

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

from hvd_rl.config.text_files import encoding_of
from hvd_rl.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 20_000  # with aliases expanded
MAX_DEPTH = 32

# Where people mean something else than YAML 1.2 does. Dates and codes such as 0x10 stay text.
_DEPARTURES = re.compile(
    r"(?P<bool>yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF)|(?P<null>None)|(?P<float>[-+]?\.\d[\d_]*[eE]\d+)"
    r"|(?P<str>=|\d{4}-.*|[-+]?(?:0[box]|\.?_).*)",
    re.ASCII,
)


class _Resolver(VersionedResolver):
    processing_version = (1, 2)  # whatever the file declares: in 1.1, 010 is 8 and 1:30 is 90

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0] and (match := _DEPARTURES.fullmatch(value)):
            return Tag(suffix=f"tag:yaml.org,2002:{match.lastgroup}")
        return super().resolve(kind, value, implicit)


class _Composer(Composer):
    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._values = self._depth = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts values as it parses, an alias for all that it stands for, so a bomb is never expanded."""
        mark, is_alias = self.parser.peek_event().start_mark, self.parser.check_event(AliasEvent)
        before = self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._values += self._sizes.get(id(node), MAX_VALUES) if is_alias else 1
        if self._values > MAX_VALUES:
            problem = f"more than {MAX_VALUES:,} values, counting what aliases expand to"
            raise MarkedYAMLError(problem=problem, problem_mark=mark)
        if not is_alias:
            self._sizes[id(node)] = self._values - before
        return node


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        if node.merge:  # ruamel.yaml looks for duplicate keys only in a mapping without `<<`
            self.construct_mapping(MappingNode(node.tag, node.value[len(node.merge) :]))


class _Representer(SafeRepresenter):
    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        """Only double quotes allow the escapes that keep odd spaces and line breaks as they are."""
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)


def _yaml() -> YAML:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Composer = _Resolver, _Composer
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.default_flow_style, yaml.sort_base_mapping_type_on_output, yaml.width = False, False, MAX_FILE_BYTES
    return yaml


def parse_yaml(text: str, place: str) -> Any:
    try:
        return _yaml().load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        problem = f"{error.problem}"[:200]
        if "'\\t'" in problem:
            problem = "YAML allows no tab here. Use spaces"
        raise InputError(f"{place}{line}: {problem}.") from None
    except Exception as error:  # tagged values, directives and odd keys fail with Python's own errors
        raise InputError(f"{place}: not valid YAML: {' '.join(str(error).splitlines()[:1])}.") from None


def read_yaml(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{file}: larger than 1 MiB, the limit for a config file.")
    text = data.decode(encoding_of(data), errors="replace")
    # Text pasted from a web page has no-break spaces, which YAML would read as part of a key or a value.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return parse_yaml(re.sub(r"(?<![ \t])[ \t]+$", "", text, flags=re.MULTILINE) + "\n", str(file))


def format_yaml(data: Any) -> str:
    _yaml().dump(data, stream := io.StringIO())
    return stream.getvalue().replace("\xa0", "\\_")  # or `read_yaml` would take it for a pasted space
