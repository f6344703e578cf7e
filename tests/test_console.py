"""Progress and messages on a real pseudo-terminal, in a log file and in a notebook's cell."""

import contextlib
import os
import pty
import subprocess
import sys
import termios
from types import SimpleNamespace

import pytest

from hvd_rl import console
from hvd_rl.console import Console, Pace, bytes_text, clock_text, number_text, spread_text

PROGRAM = """
import sys, time
from hvd_rl.console import Console

console = Console()
with console.task("reading") as show:
    time.sleep(0.3)
    show(0.5, "{x} [bold]<b>%s and a text that goes on for longer than a narrow terminal is wide")
    console.say("said")
    Console().warn("from another console")
    print("the user's", "print")
    print("no newline", end="", file=sys.stderr)
    time.sleep(0.3)
    show(1.2)
console.say("after")
"""
MESSAGES = ["said", "warning: from another console", "the user's print", "no newline"]


def output_on_terminal(program, rows, columns):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (rows, columns))
    output = b""
    with subprocess.Popen([sys.executable, "-X", "utf8", "-c", program], stdout=terminal, stderr=terminal):
        os.close(terminal)
        with contextlib.suppress(OSError):  # which is how a closed terminal ends
            while chunk := os.read(reader, 4096):
                output += chunk
    os.close(reader)
    return output.decode()


def visible_lines(output):
    """Returns what stays on a screen, where text after a carriage return overwrites the start of its line."""
    lines = []
    for line in output.split("\n"):
        visible = ""
        for text in line.split("\r"):
            visible = text + visible[len(text) :]
        lines.append(visible.rstrip())
    return lines


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("rows", "columns"), [(24, 60), (0, 0)], ids=["narrow", "size unknown"])
def test_a_terminal_shows_a_bar_and_keeps_only_the_messages(rows, columns):
    output = output_on_terminal(PROGRAM, rows, columns)
    assert " 50% |█████     | {x} [bold]<b>%s and a text" in output
    assert "100% |██████████| reading" in output
    assert visible_lines(output) == [*MESSAGES, "after", ""]
    if columns:
        assert max(len(text) for text in output.splitlines()) < columns  # a wrapped bar could not be wiped


def test_a_bar_leaves_the_process_as_it_was():
    checks = """
import multiprocessing, threading
multiprocessing.set_start_method("spawn")
print(threading.active_count(), sys.stdout is sys.__stdout__, sys.stderr is sys.__stderr__)
"""
    assert visible_lines(output_on_terminal(PROGRAM + checks, 24, 80))[-2] == "1 True True"


def test_a_log_gets_plain_lines_that_slow_down_to_one_a_minute(clock, capsys):
    with Console().task("reading") as show:
        for second in range(1000):
            clock.now = second
            show(second / 1000, f"at {second}")
    lines = capsys.readouterr().err.splitlines()
    assert lines[1:4:2] == ["  1%  at 10", "  2%  at 20"]
    seconds = [int(line.split()[-1]) for line in lines]
    assert seconds[0] == 5
    assert seconds[-1] - seconds[-2] == 60


def test_a_console_that_does_not_speak_prints_nothing(clock, capsys):
    silent = Console(speaks=False)
    with silent.task("reading") as show:
        clock.now = 100
        show(0.5)
        silent.warn("unheard")
    assert capsys.readouterr().err == ""


def test_a_warning_is_said_once_for_its_topic(capsys):
    speaking = Console()
    for attempt in range(3):
        speaking.warn(f"attempt {attempt} failed", once_for="attempts")
    assert capsys.readouterr().err == "warning: attempt 0 failed\n"


@pytest.mark.slow
def test_a_notebook_keeps_the_bar_as_it_ended_and_needs_no_widget():
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(PROGRAM)])
    (cell,) = nbclient.NotebookClient(notebook, timeout=120).execute().cells
    assert {output.output_type for output in cell.outputs} == {"stream"}
    printed = "".join(output.text for output in cell.outputs)
    assert visible_lines(printed) == [*MESSAGES, "100% |██████████| reading", "after", ""]


def test_the_pace_forgets_what_happened_over_a_minute_ago(clock):
    pace = Pace(0)
    for second in range(2, 100, 2):
        clock.now = second
        rate = pace.rate(10_000 + 3 * second)  # a leap, and then three steps a second
    assert rate == 3


def test_times_and_sizes_read_as_people_write_them():
    assert clock_text(3723.4) == "1:02:03"
    assert [bytes_text(2.5e6), bytes_text(1234e9)] == ["2.5 MB", "1,234.0 GB"]


@pytest.mark.parametrize(
    ("mean", "deviation", "text"),
    [
        (25169.2, 2520.4, "25,169 ± 2,520 (sd)"),
        (-315051.0, 10912.0, "-315,051 ± 10,912 (sd)"),
        (999.999, 999.6, "1,000 ± 1,000 (sd)"),
        (21.456789, 0.012345, "21.457 ± 0.0123 (sd)"),
        (500.0, 0.0, "500 ± 0 (sd)"),
    ],
)
def test_a_score_is_written_as_steps_are_and_its_spread_is_named(mean, deviation, text):
    assert spread_text(mean, deviation) == text


def test_only_a_number_too_long_to_read_has_an_exponent():
    assert [number_text(value) for value in (2e-9, 3e20, float("nan"))] == ["2e-09", "3e+20", "nan"]


def test_a_name_from_a_file_does_not_act_on_the_terminal(capsys):
    Console().warn("in `\x1b[31mplan\r\x9b\u202e`, 'süd 試'\n\tis read")
    assert capsys.readouterr().err == "warning: in `\\x1b[31mplan\\r\\x9b\\u202e`, 'süd 試'\n\tis read\n"
