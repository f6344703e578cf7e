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
    from hvd_rl.console import Console
    from hvd_rl.serving.export import export_onnx, export_saved_model
    from hvd_rl.serving.saved_run import open_run
    from hvd_rl.serving.waivers import Waivers

    require_one_process("export")
    if model_format is None:
        model_format = Format.ONNX if out.suffix.lower() == ".onnx" else Format.SAVED_MODEL
    saved_run = open_run(run, best=best, trust_code=trust_code)
    waivers = Waivers(tuple(accept or ()), mask_optional)
    if model_format == Format.ONNX:
        description = export_onnx(saved_run, out.expanduser(), waivers, columns=columns)
        if saved_run.config.agent.precision != "float32":
            Console().warn(
                "The run computes in bfloat16 and the ONNX model in float32, so they differ by rounding."
            )
    else:
        description = export_saved_model(saved_run, out.expanduser(), waivers, columns=columns)
    print(f"{out}: {description['agent']} after {description['updates']:,} updates")
    _print_arrays("input", description["inputs"])
    _print_arrays("output", description["outputs"])


def _print_arrays(side: str, arrays: dict[str, dict[str, Any]]) -> None:
    for name, array in arrays.items():
        shape = ", ".join(["batch", *map(str, array["shape"][1:])])
        print(f"  {side:6} {name}: {array['dtype']}[{shape}]")
