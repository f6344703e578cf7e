"""The `hvd-rl` program: its commands, and how errors reach the user."""

import importlib.util
import os
import sys
import textwrap
import time

import typer

from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.specs.errors import ReportedError

# How long a rank other than 0 holds an error back. Rank 0 usually has the same one, and when it exits
# the launcher ends the others, so the user reads it once.
_HOLD_SECONDS = 10
_COMMANDS = (
    *("train", "evaluate", "record", "export", "inspect", "convert", "predict", "sweep", "report"),
    *("presets", "check_env", "doctor", "install_horovod"),
)

app = typer.Typer(
    help="Data-parallel DQN and offline RL on Horovod and TensorFlow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(lambda: None)
for name in _COMMANDS:
    if importlib.util.find_spec(f"hvd_rl.cli.{name}"):
        app.command(name.replace("_", "-"))(importlib.import_module(f"hvd_rl.cli.{name}").command)


def main() -> None:
    try:
        app(prog_name="hvd-rl")
    except ReportedError as error:
        launcher = detect_launcher()
        if launcher and launcher.rank != 0 and (error.shown_elsewhere or not error.alone):
            time.sleep(_HOLD_SECONDS)
        if not error.shown_elsewhere:
            print("error: " + textwrap.indent(str(error), " " * 7).lstrip(), file=sys.stderr)
        if error.alone:
            sys.stdout.flush()
            os._exit(error.exit_status)  # Horovod's shutdown would wait for the ranks that are lost
        sys.exit(error.exit_status)
