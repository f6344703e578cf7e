"""`hvd-rl export` writes a policy as a model that runs without hvd_rl."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from hvd_rl.cli.options import Accept, Best, MaskOptional, Run, TrustCode, require_one_process


class Format(enum.StrEnum):
    SAVED_MODEL = "savedmodel"
    ONNX = "onnx"


def command(
    run: Run,
    out: Annotated[Path, typer.Argument(help="A new folder for a SavedModel, or a new file for ONNX.")],
    model_format: Annotated[
        Format | None, typer.Option("--format", help="Default: onnx if OUT ends in .onnx, else savedmodel.")
    ] = None,
    columns: Annotated[
        bool, typer.Option("--columns", help="Take a table's raw columns as inputs, not the encoded vector.")
    ] = False,
    accept: Accept = None,
    mask_optional: MaskOptional = False,
    best: Best = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a run's policy as a SavedModel or as ONNX, to be served without hvd_rl."""
    from hvd_rl.serving.export import export

    require_one_process("export")
    description = export(
        run,
        out,
        format=model_format,
        columns=columns,
        accept=accept or (),
        mask_optional=mask_optional,
        best=best,
        trust_code=trust_code,
    )
    print(f"{out}: {description['agent']} after {description['updates']:,} updates")
    _print_arrays("input", description["inputs"])
    _print_arrays("output", description["outputs"])


def _print_arrays(side: str, arrays: dict[str, dict[str, Any]]) -> None:
    for name, array in arrays.items():
        shape = ", ".join(["batch", *map(str, array["shape"][1:])])
        print(f"  {side:6} {name}: {array['dtype']}[{shape}]")
