"""One rank of a SageMaker training job: where its settings come from, and where its results go."""

import contextlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvd_rl.cluster.launcher import detect_launcher, local_rank
from hvd_rl.config.settings import Config
from hvd_rl.errors import STOPPED_STATUS, InputError, JobError, ReportedError
from hvd_rl.loading import load_config
from hvd_rl.ops.hyperparameters import as_override_text
from hvd_rl.ops.synced_folder import discard_incomplete_upload
from hvd_rl.runs import code
from hvd_rl.training.launch import train_as_command

_MODEL_FILES = ("config.yaml", "policy.npz", "best_policy.npz", "summary.json", "metrics.jsonl")
_SAGEMAKERS_OWN_PREFIXES = (
    "sagemaker_",
    "_tuning_",
    "model_dir",
)  # hyper-parameters that the SDK and the tuner add
_MAX_FAILURE_LENGTH = 1024  # SageMaker shows no more


def run_job(words: Sequence[str]) -> int:
    """Trains with the job's hyper-parameters and saves the model. Returns the status to exit with.

    `words` is the command line that SageMaker's toolkit passes. An error is also left where SageMaker shows it.
    """
    try:
        _require_one_job()
        hyperparameters = _read_hyperparameters(words)
        run = Path(hyperparameters.pop("run", "") or _base_folder() / "checkpoints")
        config = _make_config(hyperparameters)
        if local_rank() == 0:
            discard_incomplete_upload(run)
        summary = train_as_command(config, run)
        if summary["rank"] == 0:
            _write_model(run, _folder("SM_MODEL_DIR", "model"))
    except ReportedError as error:
        if not error.shown_elsewhere:
            _report_failure(str(error))
        raise
    # SageMaker keeps no model of a job that fails, so only a stop by a signal counts as unfinished.
    return STOPPED_STATUS if summary.get("stop_reason") in ("SIGTERM", "SIGINT") else 0


def _base_folder() -> Path:
    """Returns /opt/ml, unless the job is laid out elsewhere."""
    model = os.environ.get("SM_MODEL_DIR")
    return Path(model).parent if model else Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))


def _folder(variable: str, usual_name: str) -> Path:
    return Path(os.environ.get(variable) or _base_folder() / usual_name)


def _parse_json(text: str | bytes, place: str | Path, expected_type: type) -> Any:
    """Returns the dict or the list in the text. Raises InputError if it holds anything else."""
    with contextlib.suppress(ValueError):
        data = json.loads(text)
        if isinstance(data, expected_type):
            return data
    raise InputError(f"{place}: should hold a JSON {'object' if expected_type is dict else 'list'}.")


def _require_one_job() -> None:
    """Raises InputError if there are several hosts, and no launcher has joined them."""
    hosts = _parse_json(os.environ.get("SM_HOSTS", "[]"), "SM_HOSTS", list)
    launcher = detect_launcher()
    if len(hosts) > 1 and not (launcher and launcher.tasks > 1):
        raise InputError(
            f"SM_HOSTS: each of these {len(hosts)} hosts would train alone, and overwrite the others' checkpoints. "
            "Set the hyper-parameter sagemaker_mpi_enabled to true."
        )


def _read_hyperparameters(words: Sequence[str]) -> dict[str, str]:
    """Returns our hyper-parameters, each as the text that it would be on a command line.

    The toolkit gives them as arguments and in SM_HPS, which wins because the arguments garble mappings and nulls.
    Without the toolkit they are in a file, and arguments win over that.
    """
    values: dict[str, object] = dict(_parse_arguments(words))
    file = _base_folder() / "input/config/hyperparameters.json"
    if "SM_HPS" in os.environ:
        values |= _parse_json(os.environ["SM_HPS"], "SM_HPS", dict)
    elif file.exists():
        values = _parse_json(file.read_bytes(), file, dict) | values
        # The SDK writes each value as JSON. A setting is read as YAML, which drops the quotes, but these are not.
        for name in ("config", "run"):
            if name in values:
                values[name] = str(values[name]).strip('"')
    return {
        name: as_override_text(name, value)
        for name, value in values.items()
        if not name.startswith(_SAGEMAKERS_OWN_PREFIXES)
    }


def _parse_arguments(words: Sequence[str]) -> dict[str, str]:
    flags = words[::2]
    texts = words[1::2]
    if len(flags) != len(texts) or not all(flag.startswith("-") for flag in flags):
        raise InputError("command line: expected pairs such as --config cartpole --train.env_steps 50000.")
    return {flag.lstrip("-"): text for flag, text in zip(flags, texts, strict=True)}


def _make_config(hyperparameters: dict[str, str]) -> Config:
    """Returns the job's config. An offline run that names no dataset takes the training channel."""
    source = hyperparameters.get("config")
    if not source:
        raise InputError(
            "hyper-parameters: config is missing. Give a preset's name, such as cartpole, or a YAML file's path."
        )
    overrides = [f"{name}={text}" for name, text in hyperparameters.items() if name != "config"]
    config = load_config(source, overrides)
    channel = os.environ.get("SM_CHANNEL_TRAIN") or os.environ.get("SM_CHANNEL_TRAINING")
    if config.online or config.dataset.paths or not channel:
        return config
    return load_config(source, [f"dataset.path={json.dumps(channel)}", *overrides])


def _write_model(run: Path, model: Path) -> None:
    """Copies the run without its checkpoints, as a folder that `load_policy`, `evaluate` and `export` open."""
    try:
        model.mkdir(parents=True, exist_ok=True)
        for name in _MODEL_FILES:
            if (run / name).exists():
                shutil.copy(run / name, model / name)
        if (run / code.CODE_FOLDER).is_dir():
            shutil.copytree(run / code.CODE_FOLDER, model / code.CODE_FOLDER, dirs_exist_ok=True)
    except OSError as error:
        raise JobError(f"{model}: the model cannot be written: {error}. It is still in {run}.") from None


def _report_failure(cause: str) -> None:
    """Writes the cause where SageMaker shows it. A long one loses its middle, as a traceback ends with its cause."""
    text = cause if len(cause) <= _MAX_FAILURE_LENGTH else f"{cause[:400]}\n...\n{cause[-600:]}"
    output = _folder("SM_OUTPUT_DIR", "output")
    with contextlib.suppress(OSError):  # the cause is still shown
        output.mkdir(parents=True, exist_ok=True)
        (output / "failure").write_text(text, encoding="utf-8")
