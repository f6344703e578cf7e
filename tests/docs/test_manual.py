"""The manual's links lead somewhere, and the config keys that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", "SECURITY.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

_FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_KEY_ROW = re.compile(r"^\| `([a-z_.]+)` \|", re.MULTILINE)
# These look like keys, but are the names of files or Python attributes.
_FILE_NAME = re.compile(r"\.(py|md|json|yaml|npz)$")
_PYTHON_NAMES = {"optimizer.model_copy"}


def prose(text: str) -> str:
    return _FENCED_BLOCK.sub("", text)


def anchors(text: str) -> set[str]:
    """Returns the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    """Returns the page's relative links whose file or anchor does not exist."""
    text = re.sub(r"`[^`]*`", "", prose(page.read_text()))  # `heads[NAME](features)` is no link
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", text):
        if "://" in link:
            continue
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            broken.append(link)
    return broken


def unknown_keys(text: str, known_keys: set[str]) -> set[str]:
    """Returns the config keys that the text names and that are not known.

    An entry of a known key, such as `env.kwargs.fee`, counts as known, and so does a group, such as `dataset.columns`.
    """
    # Python code names a key only in quotes: `env.reset` there is a method.
    for language, code in _FENCED_BLOCK.findall(text):
        if language == "python":
            text = text.replace(code, " ".join(re.findall(r'"([^"\n]*)"', code)) + "\n")
    sections = "|".join({key.partition(".")[0] for key in known_keys if "." in key})
    names = set(re.findall(rf"(?<![\w./-])(?:{sections})(?:\.[a-z_0-9]+)+", text)) - _PYTHON_NAMES

    def is_known(name: str) -> bool:
        return any(
            name == key or name.startswith(f"{key}.") or key.startswith(f"{name}.") for key in known_keys
        )

    return {name for name in names if not _FILE_NAME.search(name) and not is_known(name)}


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(ROOT / page) == []


@pytest.mark.parametrize("page", PAGES)
def test_every_key_that_a_page_names_is_in_the_key_reference(page):
    known_keys = set(_KEY_ROW.findall((ROOT / "docs/config.md").read_text()))
    assert "agent.gamma" in known_keys
    assert unknown_keys((ROOT / page).read_text(), known_keys) == set()


def test_a_missing_file_or_anchor_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `real` one\n```sh\n# comment\n```\n[a](#a-real-one) [b](#comment) [c](gone.md)\n")
    assert broken_links(page) == ["#comment", "gone.md"]


def test_a_mistyped_key_is_noticed_in_prose_commands_and_python():
    text = (
        '`env.idd` `env.kwargs.fee`\n```sh\nx env.di=1 env.py\n```\n```python\nenv.reset({"env.i": 1})\n```\n'
    )
    assert unknown_keys(text, {"env.id", "env.kwargs"}) == {"env.idd", "env.di", "env.i"}
