"""Writes a run's policy as a SavedModel or as ONNX, with a description of its inputs and outputs."""

import dataclasses
import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hvd_rl import __version__
from hvd_rl.atomic import require_new, staged
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.console import Console
from hvd_rl.errors import InputError, import_extra
from hvd_rl.serving.saved_run import SavedRun, open_run
from hvd_rl.serving.waivers import NO_WAIVERS, Waivers

if TYPE_CHECKING:
    import onnx

    from hvd_rl.serving.raw_columns import RawColumns
    from hvd_rl.serving.signature import ServingFunction

FORMAT_VERSION = 1
_OPSET = 18
_CHECKED_ROWS = 8
# How far the ONNX model may be off, as a share of the largest output. It catches a wrong translation, not rounding.
_TOLERANCE = 1e-3

Description = dict[str, Any]  # JSON


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    columns: bool = False,
    accept: str | Sequence[str] = (),
    mask_optional: bool = False,
    best: bool = False,
    trust_code: bool = False,
) -> Description:
    """Writes a run's policy as `hvd-rl export` does, and returns the description of its inputs and outputs.

    The `format` is "savedmodel" or "onnx". By default it is the latter if `out` ends in `.onnx`.
    """
    file = Path(out).expanduser()
    if format is None:
        format = "onnx" if file.suffix.lower() == ".onnx" else "savedmodel"
    if format not in ("onnx", "savedmodel"):
        raise InputError(f"format is {format!r}, and has to be 'savedmodel' or 'onnx'.")
    saved = open_run(Path(run), best=best, trust_code=trust_code)
    waivers = Waivers.of(accept, mask_optional)
    if format == "savedmodel":
        return export_saved_model(saved, file, waivers, columns=columns)
    description = export_onnx(saved, file, waivers, columns=columns)
    if saved.config.agent.precision != "float32":
        Console().warn(
            "The run computes in bfloat16 and the ONNX model in float32, so they differ by rounding."
        )
    return description


def export_saved_model(
    run: SavedRun, out: Path, waivers: Waivers = NO_WAIVERS, *, columns: bool = False
) -> Description:
    """Writes the folder `out`, and returns the description, which is also in it as `policy.json`.

    With `columns`, the model takes a table's raw columns in place of the encoded observation.
    """
    require_new(out)
    serving = _serving(run, waivers, columns=columns, for_onnx=False)
    entry = _raw_columns(run, serving, waivers) if columns else serving
    tf = import_tensorflow()
    signature = entry.function.get_concrete_function()
    module = tf.Module()
    module.weights = list(signature.variables)
    description = _describe(run, entry)
    with staged(out) as draft:
        draft.mkdir()
        try:
            tf.saved_model.save(module, str(draft), signatures={"serving_default": signature})
        except tf.errors.OpError as error:
            raise OSError(error.message) from None
        _write_description(draft / "policy.json", description)
    return description


def export_onnx(
    run: SavedRun, out: Path, waivers: Waivers = NO_WAIVERS, *, columns: bool = False
) -> Description:
    """Writes the file `out`, and returns the description, which is also in its metadata and in `OUT.json`.

    With `columns`, the model takes a table's raw columns in place of the encoded observation.
    """
    description_file = Path(f"{out}.json")
    require_new(out)
    if not _is_description(description_file):  # one of ours may be left from an export that was killed
        require_new(description_file)
    run = _in_float32(run)
    serving = _serving(run, waivers, columns=columns, for_onnx=True)
    raw_columns = _raw_columns(run, serving, waivers) if columns else None
    model = _checked_onnx(run, serving, raw_columns)
    description = _describe(run, raw_columns or serving)
    model.metadata_props.add(key="hvd_rl", value=json.dumps(description))
    with staged(out) as model_draft, staged(description_file) as description_draft:  # the model appears last
        _write_description(description_draft, description)
        model_draft.write_bytes(model.SerializeToString())
    return description


def _serving(run: SavedRun, waivers: Waivers, *, columns: bool, for_onnx: bool) -> "ServingFunction":
    if waivers.mask_optional and not columns:
        raise InputError(
            "--mask-optional is for --columns. Without those, pass a mask that is true throughout."
        )
    claim_device(None)  # the model must not depend on this host's GPU
    network = run.network()
    from hvd_rl.serving.graph_checks import GraphChecks
    from hvd_rl.serving.signature import ServingFunction

    feature_checks = run.feature_checks(lambda: network, waivers, by_name=columns)
    return ServingFunction(network, GraphChecks(feature_checks, for_onnx=for_onnx))


def _raw_columns(run: SavedRun, serving: "ServingFunction", waivers: Waivers) -> "RawColumns":
    from hvd_rl.serving.raw_columns import RawColumns

    task = run.policy.task
    if not task.observation.features or run.policy.frame_stack > 1:
        raise InputError(f"{run.path}: --columns is for a policy that acts on single rows of a table.")
    if task.masked and not task.action.discrete:
        raise InputError(
            f"{run.path}: --columns reads the allowed actions only if they are Discrete. Leave it out."
        )
    allowed = run.config.dataset.columns.allowed or task.allowed_column or "allowed"
    return RawColumns(serving, task, allowed, mask_optional=waivers.mask_optional)


def _describe(run: SavedRun, entry: "ServingFunction | RawColumns") -> Description:
    """Returns where the model came from, and what a caller has to know of its inputs and outputs."""
    action = run.policy.task.action
    box = action.box or action
    action_columns = run.config.dataset.columns.action
    names_each_element = isinstance(action_columns, list) and len(action_columns) == action.elements
    names_each_element &= not (action.discrete or action.parts)
    return {
        "format_version": FORMAT_VERSION,
        "hvd_rl": __version__,
        "agent": run.config.agent.name,
        "updates": run.policy.updates,
        **entry.describe(),
        "action_columns": action_columns if names_each_element else [],
        "action_low": [bound if math.isfinite(bound) else None for bound in box.low],
        "action_high": [bound if math.isfinite(bound) else None for bound in box.high],
    }


def _write_description(file: Path, description: Description) -> None:
    file.write_text(json.dumps(description, indent=2) + "\n")


def _is_description(file: Path) -> bool:
    try:
        contents = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(contents, dict) and contents.keys() >= {"format_version", "hvd_rl", "inputs", "outputs"}


def _in_float32(run: SavedRun) -> SavedRun:
    """Returns the run set to compute in float32, as its weights are. ONNX Runtime has no bfloat16 on CPUs."""
    agent = run.config.agent.model_copy(update={"precision": "float32"})
    return dataclasses.replace(run, config=run.config.model_copy(update={"agent": agent}))


def _checked_onnx(
    run: SavedRun, serving: "ServingFunction", raw_columns: "RawColumns | None"
) -> "onnx.ModelProto":
    """Returns the ONNX model, after checking its outputs against TensorFlow's.

    The converter passes on operations that it does not know, so only running the model shows that it works.
    """
    from hvd_rl.serving.graph_checks import name_refusals

    # ONNX Runtime reports to Microsoft from the moment of its import, whatever its API is told afterwards.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    tf2onnx = import_extra("tf2onnx", "onnx", "--format onnx")
    onnxruntime = import_extra("onnxruntime", "onnx", "--format onnx")
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # only fatal errors

    entry = raw_columns or serving
    example = entry.example(_CHECKED_ROWS)
    expected = {name: tensor.numpy() for name, tensor in entry.function(*example.values()).items()}
    try:
        model, _ = tf2onnx.convert.from_function(serving.function, serving.inputs, opset=_OPSET)
        for value in [*model.graph.input, *model.graph.output]:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        if raw_columns:
            model = raw_columns.before(model)
        name_refusals(model)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        outputs = session.run(list(expected), example)
    except Exception as error:  # neither library has a base class for its errors
        raise _no_onnx_form(run, " ".join(str(error).split())[:400]) from None

    for (name, wanted), output in zip(expected.items(), outputs, strict=True):
        if name.startswith("action") and "q_values" in expected:
            continue  # rounding may break a tie between two actions either way
        if not np.allclose(output, wanted, rtol=0, atol=_TOLERANCE * max(1, np.abs(wanted).max())):
            raise _no_onnx_form(run, f"the converted model gives another {name}.")
    return model


def _no_onnx_form(run: SavedRun, reason: str) -> InputError:
    return InputError(f"{run.path}: its network has no ONNX form: {reason}\nExport it as a SavedModel.")
