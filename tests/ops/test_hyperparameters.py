"""A hyper-parameter arrives as the value that the user gave to SageMaker's SDK."""

import contextlib
import json
import math
from http import HTTPStatus
from pathlib import PurePosixPath

import numpy as np
import pytest

from hvd_rl.arguments import from_typed_json
from hvd_rl.config.yaml_text import parse_yaml
from hvd_rl.errors import InputError
from hvd_rl.ops.hyperparameters import as_override_text
from hvd_rl.ops.sagemaker import _make_config, _read_hyperparameters
from tests.support.jobs import SUPPORT


def as_sent(value):
    """The SDK prints the value, and the toolkit decodes what it can."""
    with contextlib.suppress(ValueError):
        return json.loads(str(value))
    return str(value)


def arrived(value):
    return from_typed_json(parse_yaml(as_override_text("env.kwargs", as_sent(value)), "test"))


@pytest.mark.parametrize(
    "value",
    [
        {"cap": None, "on": True, "rate": 1e-05, "most": math.inf, "least": -math.inf},
        {"names": ["None", "007", "NO", "inf", "f(x)", "<b>"], "by_number": {1: "one", 2.5: "more"}},
        {"path": "C:\\new\tfolder\n", "quotes": 'it\'s "so"', "place": "Łódź 🏭"},
        {"walls": [(0, 1), (2, -3)], "none": (), "one": (7,)},
        None,
        False,
        math.inf,
        [64, 64],
        "ALE/Breakout-v5",
        "(draft) prices",
    ],
)
def test_plain_data_arrives_unchanged(value):
    assert repr(arrived(value)) == repr(value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("{cap: null, mode: fast}", {"cap": None, "mode": "fast"}),
        ("{'cap': null, 'on': true}", {"cap": None, "on": True}),
        ("[price, weight (kg), 'f(x)']", ["price", "weight (kg)", "f(x)"]),
        ("[price(usd), <none>]", ["price(usd)", "<none>"]),
    ],
)
def test_a_value_that_was_written_as_yaml_is_read_as_yaml(text, value):
    assert arrived(text) == value


@pytest.mark.parametrize(
    "value",
    [
        {"gain": np.float32(0.5)},
        {"gains": np.array([1, 2])},
        [np.int64(64), np.int64(64)],
        {"flag": np.True_},
        {"file": PurePosixPath("a.csv")},
        {"status": HTTPStatus.OK},
        {"function": len},
        {"days": {1, 2}},
        {"key": b"x"},
        {(0, 1): "wall"},
    ],
)
def test_an_object_that_was_only_printed_is_refused(value):
    with pytest.raises(InputError, match=r"env\.kwargs: holds a Python object.*Give plain numbers"):
        arrived(value)


def test_the_job_gets_the_tuples_and_nones_in_its_settings(monkeypatch):
    given = {"config": "ppo", "env.kwargs": {"cap": None, "grid": (4, 5)}, "agent.hidden_units": (8, 8)}
    given["env.kwargs.goal"] = (0, (1, 2))
    given["env.factory"] = f"{SUPPORT / 'envs.py'}:Forever"
    monkeypatch.setenv("SM_HPS", json.dumps({name: as_sent(value) for name, value in given.items()}))
    config = _make_config(_read_hyperparameters([]))
    assert config.env.kwargs == {"cap": None, "grid": (4, 5), "goal": (0, (1, 2))}
    assert list(config.agent.hidden_units) == [8, 8]
