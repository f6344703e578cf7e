"""The `hvd-rl presets` command."""

from typing import Annotated

import typer

from hvd_rl.config.presets import preset_files, preset_summary
from hvd_rl.errors import InputError, suggestion


def command(name: Annotated[str | None, typer.Argument(help="Print this preset's YAML.")] = None) -> None:
    """List the presets, or print one."""
    files = preset_files()
    if name is None:
        width = max(map(len, files))
        for preset, file in files.items():
            print(f"{preset:{width}}  {preset_summary(file)}")
    elif name in files:
        print(files[name].read_text(encoding="utf-8"), end="")
    else:
        raise InputError(f"There is no preset {name}.{suggestion(name, files)}")
