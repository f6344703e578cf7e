"""The presets that ship inside the package."""

from pathlib import Path


def preset_files() -> dict[str, Path]:
    package = Path(__file__).resolve().parent.parent
    # Installed, they are inside the package; in a checkout, beside it.
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"), key=lambda file: file.stem)}


def preset_summary(file: Path) -> str:
    """A preset's first line, which is a comment that says what it is."""
    return file.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
