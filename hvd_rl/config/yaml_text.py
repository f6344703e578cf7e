"""Reads YAML as people type and save it, within limits; and writes it so that it reads back the same."""

import codecs
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from hvd_rl.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 20_000  # with aliases expanded
MAX_DEPTH = 32

# YAML 1.2's numbers, with underscores. PyYAML's own follow 1.1, where 1e-4 is text, 010 is 8 and 1:30 is 90.
_SCALARS = {
    "int": r"[-+]?[0-9][0-9_]{0,99}",
    "float": r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "bool": r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "null": r"~|null|Null|NULL|None|",
    "merge": r"<<",
}
_RESOLVERS = {
    None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{form})\\Z")) for tag, form in _SCALARS.items()]
}
_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar = _RESOLVERS  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._depth = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts values as it parses, an alias for all that it stands for, so a bomb is never expanded."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        before = self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._values += self._sizes.get(id(node), MAX_VALUES) if is_alias else 1
        if self._values > MAX_VALUES:
            problem = f"more than {MAX_VALUES:,} values, counting what aliases expand to"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        if not is_alias:
            self._sizes[id(node)] = self._values - before
            if isinstance(node, yaml.MappingNode):
                _refuse_duplicate_keys(node)
        return node


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers: ClassVar = _RESOLVERS  # type: ignore[misc]


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def _refuse_duplicate_keys(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in lines:
                problem = f"the key {key.value} is already set on line {lines[key.value]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def parse_yaml(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        problem = f"{error.problem}"
        if "'\\t'" in problem:
            problem = "YAML allows no tab here. Use spaces"
        raise InputError(f"{place}{line}: {problem}.") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three: tagged values
        raise InputError(f"{place}: not valid YAML: {str(error).splitlines()[0]}.") from None


def read_yaml(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{file}: larger than 1 MiB, the limit for a config file.")
    # Text pasted from a web page has no-break spaces, which YAML would read as part of a key or a value.
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return parse_yaml(re.sub(r"(?<![ \t])[ \t]+$", "", text, flags=re.MULTILINE) + "\n", str(file))


def _decode(data: bytes) -> str:
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # what Windows editors call ANSI


def format_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
