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
from hvd_rl.ops.synced_folder import settle
from hvd_rl.runs import code
from hvd_rl.training.launch import train

_MODEL_FILES = ("config.yaml", "policy.npz", "best_policy.npz", "summary.json", "metrics.jsonl")
_DATASET_CHANNELS = ("SM_CHANNEL_TRAIN", "SM_CHANNEL_TRAINING")
_NOT_OURS = ("sagemaker_", "_tuning_", "model_dir")  # what the SDK and the tuner add


def run_job(words: Sequence[str]) -> int:
    """The status to exit with."""
    try:
        _require_one_job()
        values = _hyperparameters(words)
        run = Path(values.pop("run", "") or _base() / "checkpoints")
        config = _config(values)
        if local_rank() == 0:
            settle(run)
        summary = train(config, run)
        if summary["rank"] == 0:
            _write_model(run, _folder("SM_MODEL_DIR", "model"))
    except ReportedError as error:
        if not error.shown_elsewhere:
            _report_failure(str(error))
        raise
    # SageMaker keeps no model of a job that fails, so only a preemption counts as unfinished.
    return STOPPED_STATUS if summary.get("stop_reason") == "SIGTERM" else 0


def _base() -> Path:
    """/opt/ml, but for a job that is laid out elsewhere."""
    model = os.environ.get("SM_MODEL_DIR")
    return Path(model).parent if model else Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))


def _folder(variable: str, name: str) -> Path:
    return Path(os.environ.get(variable) or _base() / name)


def _json(text: str | bytes, place: object, kind: type) -> Any:
    with contextlib.suppress(ValueError):
        if isinstance(data := json.loads(text), kind):
            return data
    raise InputError(f"{place}: should hold a JSON {'object' if kind is dict else 'list'}.")


def _require_one_job() -> None:
    hosts, launcher = _json(os.environ.get("SM_HOSTS", "[]"), "SM_HOSTS", list), detect_launcher()
    if len(hosts) > 1 and not (launcher and launcher.tasks > 1):
        raise InputError(
            f"SM_HOSTS: each of these {len(hosts)} hosts would train alone, and overwrite the others' checkpoints. "
            "Set the hyper-parameter sagemaker_mpi_enabled to true."
        )


def _hyperparameters(words: Sequence[str]) -> dict[str, str]:
    """As the command line's texts. The toolkit's arguments garble mappings and nulls, so its JSON wins."""
    names, texts = words[::2], words[1::2]
    if len(names) != len(texts) or not all(name.startswith("-") for name in names):
        raise InputError("command line: expected pairs such as --config cartpole --train.env_steps 50000.")
    values: dict[str, Any] = {name.lstrip("-"): text for name, text in zip(names, texts, strict=True)}
    file = _base() / "input/config/hyperparameters.json"
    if "SM_HPS" in os.environ:
        values |= _json(os.environ["SM_HPS"], "SM_HPS", dict)
    elif file.exists():
        values = _json(file.read_bytes(), file, dict) | values
        values |= {name: _unquoted(values[name]) for name in ("config", "run") if name in values}
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
        if not name.startswith(_NOT_OURS)
    }


def _unquoted(text: Any) -> str:
    """The SDK writes each value as JSON, which a setting reads as YAML."""
    return str(text).strip('"')


def _config(values: dict[str, str]) -> Config:
    if not (source := values.pop("config", None)):
        raise InputError(
            "hyper-parameters: config is missing. Give a preset's name, such as cartpole, or a YAML file's path."
        )
    overrides = [f"{name}={text}" for name, text in values.items()]
    channel = next(filter(None, map(os.environ.get, _DATASET_CHANNELS)), None)
    config = load_config(source, overrides)
    if config.online or config.dataset.paths or channel is None:
        return config
    return load_config(source, [f"dataset.path={json.dumps(channel)}", *overrides])


def _write_model(run: Path, model: Path) -> None:
    """A run folder without its checkpoints, which `load_policy`, `evaluate` and `export` open."""
    try:
        model.mkdir(parents=True, exist_ok=True)
        for name in _MODEL_FILES:
            if (run / name).exists():
                shutil.copyfile(run / name, model / name)
        if (run / code.FOLDER).is_dir():
            shutil.copytree(run / code.FOLDER, model / code.FOLDER, dirs_exist_ok=True)
    except OSError as error:
        raise JobError(f"{model}: the model cannot be written: {error}. It is still in {run}.") from None


def _report_failure(cause: str) -> None:
    """SageMaker shows the first 1,024 characters, and a traceback has its cause at the end."""
    text = cause if len(cause) <= 1024 else f"{cause[:400]}\n...\n{cause[-600:]}"
    output = _folder("SM_OUTPUT_DIR", "output")
    with contextlib.suppress(OSError):  # the cause is still shown
        output.mkdir(parents=True, exist_ok=True)
        (output / "failure").write_text(text, encoding="utf-8")
