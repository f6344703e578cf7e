"""Arguments reach the user's code with the types that they were given."""

import collections
import enum
from pathlib import Path

import numpy as np
import pytest

import hvd_rl
from hvd_rl.agents.registry import make_agent
from hvd_rl.agents.unused_settings import setting_warnings
from hvd_rl.arguments import as_declared, lost_texts
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.runs.config_file import read_config, write_config
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.support.jobs import TINY, train

Point = collections.namedtuple("Point", "x y")
Level = enum.IntEnum("Level", "EASY")
TYPED_ENV = """import pathlib, gymnasium
def make(grid, folder, country, slippery=True):
    assert (grid, folder, country, slippery) == ((4, [5]), pathlib.Path("maps"), "NO", False)
    return gymnasium.make("CartPole-v1", max_episode_steps=5)
"""
FLAGGED_CODE = """import keras
from hvd_rl.agents.q_learning.dqn import DQN
class Flagged(DQN):
    def __init__(self, settings, bold=True):
        super().__init__(settings)
        self.bold = bold
def torso(x, wide=True):
    return keras.layers.Dense(9 if wide else 3)(x)
"""


def test_unquoted_values_mean_what_yaml_1_2_says(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "extends: cartpole\nagent.dueling: yes\nreplay.prioritized: off\n"
        "env.kwargs: {country: NO, heater: on, open: 12:30, day: 2024-03-13, address: 0x10, flag: false}\n"
        "dataset.columns.ignore: [no, 0x10]\n"
    )
    config = hvd_rl.load_config(tmp_path / "c.yaml", ["env.kwargs.answer=no"])
    texts = {"country": "NO", "heater": "on", "open": "12:30", "day": "2024-03-13", "answer": "no"}
    assert config.env.kwargs == texts | {"address": 16, "flag": False}
    assert (config.agent.dueling, config.replay.prioritized) == (True, False)
    assert config.dataset.columns.ignore == ["no", "0x10"]
    write_config(tmp_path, config)
    assert read_config(tmp_path) == config


def test_a_word_becomes_a_bool_only_for_a_parameter_that_is_one():
    def make(country, sparse: bool, slippery=True, mode="on", level: str | bool = False): ...

    words = dict.fromkeys(("country", "sparse", "slippery", "mode", "level"), "no")
    assert as_declared(make, words) == words | {"sparse": False, "slippery": False}


@pytest.mark.parametrize("word", ["no", "Off", "false"])
def test_a_negative_word_is_never_taken_for_true_where_no_signature_says_what_it_is(word):
    def make(config, heater="on", **more): ...

    given = {"config": {"lakes": [{"slippery": word}]}, "heater": word, "sparse": word, "country": "NO"}
    arguments = as_declared(make, given)
    assert arguments == given
    assert arguments["heater"] and arguments["country"]
    for undeclared in (arguments["config"]["lakes"][0]["slippery"], arguments["sparse"]):
        with pytest.raises(hvd_rl.InputError, match="write false"):
            bool(undeclared)


def test_an_argument_gets_the_type_that_its_parameter_declares():
    def make(size: tuple[int, int] | None, steps: int, limit=0.0, gravity=10, title="(8, 8)"): ...

    given = {"size": "(8, 8)", "steps": 1e5, "limit": "-inf", "gravity": 12.0, "title": "(1, 2)"}
    expected = given | {"size": (8, 8), "steps": 100_000, "limit": float("-inf")}
    assert repr(as_declared(make, given)) == repr(expected)


@pytest.mark.parametrize("text", ["#ff0000", "shift: night", "lot #4", "&more", "*.csv", "- 5", "50%", "C:"])
def test_signs_in_an_argument_on_the_command_line_are_part_of_its_text(text):
    assert hvd_rl.load_config("dqn", ["env.id=CartPole-v1", f"env.kwargs.note={text}"]).env.kwargs == {
        "note": text
    }


def test_a_number_for_a_parameter_that_takes_a_text_is_refused_and_quotes_settle_it(tmp_path):
    def make(version: str, sku="", timeout="auto", level: str | int = "1"): ...

    numbers = dict.fromkeys(["version", "sku", "timeout", "level"], 3.1)
    assert [problem.split("`")[1] for problem in lost_texts(make, numbers, "env.kwargs")] == [
        "version",
        "sku",
    ]
    (tmp_path / "versioned.py").write_text(
        "import gymnasium\ndef make(version: str):\n    return gymnasium.make('CartPole-v1')"
    )
    settings = [*TINY, f"env.factory={tmp_path}/versioned.py:make"]
    with pytest.raises(
        hvd_rl.InputError, match=r"`version` takes a text.*the number 3\.1\. Put the value in quotes"
    ):
        train(tmp_path / "run", *settings, "env.kwargs.version=3.10")
    train(tmp_path / "run", *settings, "env.kwargs.version='3.10'")
    assert read_config(tmp_path / "run").env.kwargs == {"version": "3.10"}


def test_a_network_and_an_agent_get_their_flags_as_bools(tmp_path):
    (tmp_path / "flagged.py").write_text(FLAGGED_CODE)
    code = {"name": f"{tmp_path}/flagged.py:Flagged", "network": f"{tmp_path}/flagged.py:torso"}
    arguments = {"kwargs": {"bold": "off"}, "network_kwargs": {"wide": "no"}}
    agent = make_agent(hvd_rl.load_config("cartpole", {"agent": code | arguments}).agent)
    network = agent.network(TaskSpec(ObservationSpec((Field((), (4,), "float32"),)), ActionSpec(2)), 1)
    assert agent.bold is False
    assert (4, 3) in [array.shape for array in network.state_dict().values()]


@pytest.mark.filterwarnings("error")
def test_tuples_and_paths_survive_being_stored_and_compare_as_lists_and_texts(tmp_path):
    def config_with(grid, folder):
        settings = {
            "env.kwargs": {"grid": grid, "folder": folder},
            "env.wrappers": ({"a:Wrapper": {"shape": grid}},),
            "optimizer.kwargs.betas": grid,
        }
        return hvd_rl.load_config("cartpole", settings)

    write_config(tmp_path, config_with((4, (5, 6)), Path("maps")))
    for config in (read_config(tmp_path), hvd_rl.load_config(tmp_path / "config.yaml")):
        assert config.model_dump()["env"]["kwargs"] == {"grid": (4, (5, 6)), "folder": Path("maps")}
        assert config.env.wrappers == [{"a:Wrapper": {"shape": (4, (5, 6))}}]
        assert config.optimizer.kwargs == {"betas": (4, (5, 6))}
        assert experiment_settings(config) == experiment_settings(config_with([4, [5, 6]], "maps"))


@pytest.mark.parametrize(
    "value", [np.array([1.0, 2.0]), {"a": [np.eye(2)]}, range(3), Point(1, 2), Level.EASY]
)
def test_an_argument_that_would_arrive_as_another_type_is_refused(value):
    with pytest.raises(hvd_rl.InputError, match=r"env\.kwargs\.x: a run cannot store .* functools\.partial"):
        hvd_rl.load_config("cartpole", {"env.kwargs.x": value})


@pytest.mark.slow
def test_an_actor_and_a_saved_policys_env_get_the_same_types(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED_ENV)
    kwargs = "{grid: {$tuple: [4, [5]]}, folder: {$path: maps}, country: NO, slippery: no}"
    train(tmp_path / "run", *TINY, f"env.factory={tmp_path}/typed.py:make", f"env.kwargs={kwargs}")
    hvd_rl.load_policy(tmp_path / "run", trust_code=True).make_env().close()


def test_a_key_or_a_value_that_is_too_deep_is_refused(tmp_path):
    (tmp_path / "dots.yaml").write_text("extends: cartpole\n? env.kwargs" + ".a" * 3000 + "\n: 1\n")
    circle = []
    circle.append(circle)
    for arguments in (
        [tmp_path / "dots.yaml"],
        ["cartpole", ["env.kwargs" + ".a" * 3000 + "=1"]],
        ["cartpole", {"env.kwargs.x": circle}],
    ):
        with pytest.raises(hvd_rl.InputError, match="nested more than 32 deep"):
            hvd_rl.load_config(*arguments)


def test_a_stored_config_warns_only_of_the_unused_keys_that_its_user_set(tmp_path):
    given = hvd_rl.load_config("cartpole", ["agent.name=ppo", "replay.priority_exponent=0.9"])
    write_config(tmp_path, given)
    (warning,) = setting_warnings(hvd_rl.load_config(tmp_path / "config.yaml"))
    assert "config.yaml: replay.priority_exponent has no effect" in warning
