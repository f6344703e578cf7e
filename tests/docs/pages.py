"""The fenced blocks of a page under docs/."""

import re
from typing import NamedTuple

from tests.support.jobs import ROOT

_BLOCK = re.compile(r"^(<!-- not run.*-->\n)?```(\w+)\n((?s:.*?))^```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """The name in its first line, under which the reader saves it."""
        named = re.match(r"# (\w+\.(py|yaml))\n", self.text)
        return named and named[1]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(text):
    return [Block(language, code) for skipped, language, code in _BLOCK.findall(text) if not skipped]


# What a reader follows in one folder: a page, or one recipe.
WALKS = {name: blocks(page(name)) for name in ("tutorial", "two-months", "plugins", "from-sb3")} | {
    recipe.partition("\n")[0]: blocks(recipe) for recipe in page("recipes").split("\n## ")[1:]
}
