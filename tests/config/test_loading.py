import time

import pytest

import hvd_rl
from hvd_rl.agents.registry import built_in_agents, built_in_settings
from hvd_rl.config.presets import preset_files
from hvd_rl.config.reference import tables
from hvd_rl.config.yaml_text import read_yaml
from hvd_rl.runs.config_file import from_data, read_config, write_config
from tests.support.jobs import ROOT
from tests.support.presets import env_for

CLEAN = "extends: cartpole\nseed: 3\noptimizer:\n  learning_rate: 1e-4\ntrain:\n  env_steps: 50_000\n"


def load(tmp_path, content, *overrides):
    (tmp_path / "my.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return hvd_rl.load_config(tmp_path / "my.yaml", overrides)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "  \n\n"),
        f"---\n{CLEAN}...\n",
        f"# café\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("50_000", "5e4").replace("1e-4", '"0.0001"'),
        CLEAN.replace(":\n  ", "."),
        '{"extends": "cartpole", "seed": 3, "optimizer": {"learning_rate": 1e-4}, "train": {"env_steps": 50000}}',
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(tmp_path, saved):
    assert load(tmp_path, saved) == hvd_rl.load_config(
        "cartpole", ["seed=3", "optimizer.learning_rate=0.0001", "train.env_steps=50000"]
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.gama=0.9", "unknown key agent.gama. Did you mean agent.gamma"),
        ("batch_size=8", "Did you mean train.batch_size"),
        ("agent.gamma=1.5", "command line: agent.gamma: should be less than or equal to 1"),
        ("agent.gamma=.nan", "agent.gamma: should be a finite number"),
        ("train.env_steps=50,000", "without commas"),
        ("train.batch_size=true", "true is not a value"),
        ("train.batch_size=2.5", "train.batch_size"),
        ("train.updates=5", "Set one of them to null"),
        ("agent.name=Rainbow", "Did you mean rainbow"),
        ("agent.network=natur", "Did you mean nature"),
        ("agent.munchausen_scale=0.9", "agent.double: Munchausen averages"),
        ("agent.name=bc", "offline preset"),
        ("replay.capacity=20", "too small for 16 envs"),
        ("seed", "key=value"),
    ],
)
def test_a_wrong_setting_is_named_with_its_cause(override, message):
    with pytest.raises(hvd_rl.InputError, match=message):
        hvd_rl.load_config("cartpole", [override])


def test_a_dueling_head_needs_q_values_and_no_replay():
    assert hvd_rl.load_config("cartpole-pqn", ["agent.dueling=true"]).agent.dueling
    with pytest.raises(hvd_rl.InputError, match=r"agent\.dueling: ppo has no Q-values"):
        hvd_rl.load_config("cartpole-ppo", ["agent.dueling=true"])


def test_a_config_has_only_its_agents_keys_and_checks_the_others():
    config = hvd_rl.load_config("cartpole", ["agent.name=ppo", "agent.expectile=0.9"])
    assert config.agent.clip_range == 0.2
    assert not {"double", "expectile", "n_step"} & config.model_dump()["agent"].keys()
    with pytest.raises(hvd_rl.InputError, match=r"command line: agent\.expectile: should be less than 1"):
        hvd_rl.load_config("cartpole", ["agent.expectile=2"])


@pytest.mark.parametrize(
    ("preset", "setting", "message"),
    [
        ("cartpole-ppo", "agent.n_step=3", "ppo has no replay"),
        ("cartpole-pqn", "agent.noisy=true", "pqn has no replay"),
        ("cartpole-pqn", "replay.prioritized=true", "pqn has no replay"),
        ("cartpole", "agent.max_kl=0.1", "dqn has no action probabilities"),
        ("cartpole", "agent.target_network=false", "only pqn can do without"),
        ("offline-continuous", "agent.value_rescaling=true", "not of iql"),
    ],
)
def test_a_part_that_the_agent_lacks_is_refused(preset, setting, message):
    with pytest.raises(hvd_rl.InputError, match=f"command line: {setting.partition('=')[0]}: .*{message}"):
        hvd_rl.load_config(preset, [setting])


def test_a_loss_of_ones_own_can_read_every_agents_keys():
    settings = hvd_rl.load_config(
        "cartpole", ["agent.name=ppo", "agent.loss=mine:loss", "agent.expectile=0.9"]
    ).agent
    assert (settings.expectile, settings.value_max, settings.huber_delta) == (0.9, 100, 1)
    assert (settings.double, settings.n_step) == (False, 1)  # the preset's are DQN's parts


def test_a_runs_config_loads_as_a_dict_too(tmp_path):
    write_config(tmp_path, config := hvd_rl.load_config("cartpole-ppo", ["seed=3"]))
    assert hvd_rl.load_config(read_yaml(tmp_path / "config.yaml")) == config


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "seed: 4\n", "seed"),
        (CLEAN + "train.env_steps: 4\n", "set twice"),
        (CLEAN + "#" * (1 << 20), "1 MiB"),
        (BOMB, "alias"),
        ("a: &a {x: 1}\nb: {<<: *a, x: 2, x: 3}", 'line 2: found duplicate key "x"'),
        ("a: " + "[" * 50_000, "my.yaml"),
        ("seed: !!python/object/apply:os.getcwd []", "my.yaml"),
        ("extends: my.yaml", "circle"),
        ("", "expected settings"),
    ],
    ids=range(9),
)
def test_a_hostile_or_ambiguous_file_is_refused_quickly(tmp_path, content, message):
    began = time.process_time()
    with pytest.raises(hvd_rl.InputError, match=message):
        load(tmp_path, content)
    assert time.process_time() - began < 3


@pytest.mark.parametrize("preset", preset_files())
def test_a_presets_stored_config_reads_back_the_same(preset, tmp_path):
    config = hvd_rl.load_config(
        preset, [*env_for(preset), "env.kwargs={a: '1e5', b: 'null', c: [1e-9, 'no'], d.e: 010}"]
    )
    write_config(tmp_path, config)
    assert read_config(tmp_path) == config
    assert config.env.kwargs["a"] == "1e5"


@pytest.mark.parametrize(
    "preset", ["cartpole", "minatar-rainbow", "atari-large-batch", "offline-atari-cql", "cartpole-ppo"]
)
@pytest.mark.parametrize("name", ["dqn", "c51", "qr_dqn", "iqn", "munchausen", "rainbow", "rem"])
def test_a_name_works_on_any_preset(preset, name):
    config = hvd_rl.load_config(preset, [f"agent.name={name}"])
    assert config.agent.head == built_in_agents()[name].defaults.get("agent.head", config.agent.head)
    assert (config.agent.noisy, config.agent.cql_weight) == (name == "rainbow", 0)


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    config = load(tmp_path, "extends: offline\ndataset: {path: logs/*.csv}\nagent: {loss: 'loss.py:f'}")
    assert (config.dataset.path, config.agent.loss) == (f"{tmp_path}/logs/*.csv", f"{tmp_path}/loss.py:f")


def test_so_is_an_argument_that_names_a_file_there(tmp_path, monkeypatch):
    for folder in ("data", "other/data"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "prices.csv").touch()
    text = "extends: cartpole\nenv: {kwargs: {prices: data/prices.csv, mode: data, pair: BTC/USD, mark: .}}"
    others = {"mode": "data", "pair": "BTC/USD", "mark": "."}
    assert load(tmp_path, text).env.kwargs == {"prices": f"{tmp_path}/data/prices.csv", **others}
    monkeypatch.chdir(tmp_path)
    assert load(tmp_path, text).env.kwargs == {"prices": "data/prices.csv", **others}
    monkeypatch.chdir(tmp_path / "other")
    with pytest.raises(hvd_rl.InputError, match=r"env\.kwargs\.prices: data/prices\.csv exists both"):
        load(tmp_path, text)


def test_the_reference_in_the_docs_is_current():
    assert (ROOT / "docs/config.md").read_text().endswith(tables(built_in_settings()))


@pytest.mark.parametrize("text", ["%d/%m/%Y %H:%M", "2024", "no", "a: b #1"])
def test_a_text_key_takes_the_command_lines_text_as_it_is(text):
    dataset = hvd_rl.load_config(
        "offline", [f"dataset.time_format={text}", f"dataset.columns.reward={text}"]
    ).dataset
    assert dataset.time_format == dataset.columns.reward == text


@pytest.mark.parametrize(
    "text", ["net\xa0profit", "\xa0", "a\x85b", "a \nb\r", "a\u2028b", "0x10", "None", "="]
)
def test_stored_text_reads_back_letter_for_letter(tmp_path, text):
    config = from_data({"env": {"id": "A-v0", "kwargs": {text: [text]}}, "train.env_steps": 9}, "test")
    write_config(tmp_path, config)
    assert read_config(tmp_path).env.kwargs == {text: [text]}


def test_a_path_and_a_column_with_a_no_break_space_survive_in_the_runs_config(tmp_path):
    words = ["dataset.path=/my\xa0logs", "dataset.columns.reward=net\xa0profit"]
    write_config(tmp_path, hvd_rl.load_config("offline", words))
    dataset = hvd_rl.load_config(tmp_path / "config.yaml").dataset
    assert (dataset.path, dataset.columns.reward) == ("/my\xa0logs", "net\xa0profit")


def test_plain_values_mean_what_people_mean(tmp_path):
    text = "%YAML 1.1\n---\nextends: cartpole\nenv.kwargs.v: [010, 1:30, .5e1, 0x10, 2024-01-02, no, n, None]"
    assert load(tmp_path, text).env.kwargs["v"] == [10, "1:30", 5.0, 16, "2024-01-02", "no", "n", None]


NESTED = "extends: cartpole\nenv:\n  kwargs:\n    config: &c {x: 1, y: 2}\n    other: *c\n"


def test_a_dotted_key_sets_one_value_inside_a_mapping(tmp_path):
    config = load(tmp_path, NESTED, "env.kwargs.config.x=5", "env.kwargs.new.a.b=6")
    assert config.env.kwargs == {
        "config": {"x": 5, "y": 2},
        "other": {"x": 1, "y": 2},
        "new": {"a": {"b": 6}},
    }


def test_a_dotted_key_for_evaluation_keeps_the_rest_of_the_envs_mapping(tmp_path):
    config = load(tmp_path, NESTED, "evaluation.env_kwargs.config.y=7", "env.kwargs.config.x=5")
    assert config.evaluation.env_kwargs == {"config": {"x": 5, "y": 7}}
    assert config.env.kwargs["config"] == {"x": 5, "y": 2}


def test_a_name_with_a_dot_inside_the_mapping_stays_a_name(tmp_path):
    text = "extends: cartpole\nenv: {kwargs: {a.b: 1, c.d: 2}}"
    assert load(tmp_path, text, "env.kwargs.a.b=3").env.kwargs == {"a.b": 3, "c.d": 2}
