"""The `hvd-rl` program and its commands."""

import importlib
import io
import sys

import typer

from hvd_rl.cli.errors import exit_on_error
from hvd_rl.cluster.devices import allow_fewer_threads
from hvd_rl.cluster.tensorflow_import import skip_keras_extras

# Each is a module of this package with a function `command`, and optionally Click's context settings as `PARSING`.
_COMMAND_MODULES = (
    "train",
    "evaluate",
    "explain",
    "record",
    "export",
    "inspect",
    "convert",
    "predict",
    "sweep",
    "report",
    "presets",
    "check_env",
    "doctor",
    "install_horovod",
    "supervise",
    "sagemaker",
)


def _build_app() -> typer.Typer:
    app = typer.Typer(
        help="Data-parallel DQN and offline RL on Horovod and TensorFlow.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in _COMMAND_MODULES:
        module = importlib.import_module(f"hvd_rl.cli.{name}")
        register = app.command(name.replace("_", "-"), context_settings=getattr(module, "PARSING", None))
        register(module.command)
    return app


app = _build_app()


def main() -> None:
    """Runs the command line, in a process that no user's program shares."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # In an ASCII locale, printing a name with other letters must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    skip_keras_extras()
    allow_fewer_threads()
    with exit_on_error():
        app(prog_name="hvd-rl")
