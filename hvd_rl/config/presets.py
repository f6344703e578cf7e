"""The presets that ship inside the package."""

from pathlib import Path


def preset_files() -> dict[str, Path]:
    """Returns each preset's file by the preset's name, in the order of the names."""
    package = Path(__file__).resolve().parent.parent
    folder = package / "presets"
    if not folder.is_dir():  # in a checkout they lie beside the package
        folder = package.parent / "configs"
    files = sorted(folder.glob("*.yaml"), key=lambda file: file.stem)
    return {file.stem: file for file in files}


def preset_summary(file: Path) -> str:
    """Returns a preset's first line, which is a comment that says what the preset is for."""
    first_line = file.read_text(encoding="utf-8").splitlines()[0]
    return first_line.lstrip("# ")
