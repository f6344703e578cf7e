"""The tutorial, the recipes and their neighbours work as they are written."""

import ast
import os
import re
import shlex

import pytest
import typer

import hvd_rl
from hvd_rl.cli.main import app
from tests.docs.pages import WALKS, page
from tests.support.jobs import BIN, ROOT, run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("walk", WALKS)
def test_every_command_has_flags_and_settings_that_exist(walk, folder):
    assert WALKS[walk]
    for block in WALKS[walk]:
        if block.language == "python":
            ast.parse(block.text)
        if block.file:
            (folder / block.file).write_text(block.text)
        for line in block.text.replace("\\\n", "").splitlines() if block.language == "sh" else ():
            words = shlex.split(line, comments=True)
            if "hvd-rl" not in words:
                continue
            name, *arguments = words[words.index("hvd-rl") + 1 :]
            given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
            if name in ("train", "check-env", "sweep"):
                source, *overrides = [given["config"], *(given["overrides"] or ())]
                hvd_rl.load_config(
                    source,
                    [override.split(",")[0] if name == "sweep" else override for override in overrides],
                )


@pytest.mark.slow
@pytest.mark.parametrize("walk", WALKS)
def test_the_commands_and_code_run(walk, folder):
    env, shown = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}, ""
    for block in WALKS[walk]:
        if block.file:
            (folder / block.file).write_text(block.text)
            continue
        program, flags = {"sh": ("/bin/bash", "-ec"), "python": ("python", "-c")}[block.language]
        job = run(flags, block.text, program=program, env=env, seconds=900)
        shown += job.out + job.err
    print(shown)
    assert "has no effect" not in shown
    if walk == "tutorial":
        rule, learned = (int(re.search(rf"{name}: (\d+) a month", shown)[1]) for name in ("rule", "learned"))
        said = re.search(r"The rule earns about (\d+), and the policy about (\d+)", page(walk))
        assert (rule, learned) == (int(said[1]), pytest.approx(int(said[2]), rel=0.05))
        assert learned > rule
        assert "resumed from" in shown
    if walk == "two-months":
        assert shown.count("verdict: better") == 4
        lift = float(re.search(r"this policy, over the baseline +[\d.]+ +\+([\d.]+)", shown)[1])
        assert lift == pytest.approx(int(re.search(r"by about (\d+) a customer", page(walk))[1]), abs=0.7)
