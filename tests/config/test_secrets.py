"""`${env:NAME}`, and what is stored of a key or a password. All of these are made up."""

import base64
import functools
import json
import os

import pytest

import hvd_rl
from hvd_rl import masking
from hvd_rl.config import objects
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.secrets import masked, revealed, secret_variables
from hvd_rl.experiments.sweep.grid import expand
from hvd_rl.loading import override
from hvd_rl.runs.code import is_private_copy, keep_copy, read_code
from hvd_rl.runs.config_file import read_config, write_config
from hvd_rl.training.resuming import settled_config
from hvd_rl.user_code import load_callable

SECRET = "FAKE-4f9a1c77e2b0"


@pytest.fixture(autouse=True)
def _own_secrets(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(masking, "_known_secrets", {})
    monkeypatch.setattr(objects, "_exported", {})


def load(**kwargs):
    return hvd_rl.load_config("cartpole", {"env.kwargs": kwargs})


def stored_text(folder, config):
    write_config(folder, config)
    return (folder / "config.yaml").read_text()


def test_a_reference_is_read_in_any_text_and_stored_as_written(tmp_path):
    os.environ.update(BROKER=SECRET, DATA="/data", SEED="7", PW="FAKE-pw")
    (tmp_path / "my.yaml").write_text(
        "extends: cartpole\nseed: ${env:SEED}\n"
        "env:\n  kwargs: {broker: ${env:BROKER}, deep: {all: ['x ${env:BROKER}']}}\n"
        "  wrappers:\n    - a:Wrapper: {who: ${env:BROKER}}\n"
        "dataset.path:\n  - ${env:DATA}/a.csv\n  - logs/${env:SEED}.csv\n"
        "tracking.uri: postgresql://me:${env:PW}@db.invalid/mlflow\n"
    )
    config = hvd_rl.load_config(tmp_path / "my.yaml")
    assert config.env.kwargs == {"broker": SECRET, "deep": {"all": [f"x {SECRET}"]}}
    assert config.env.wrapper_calls == [("a:Wrapper", {"who": SECRET})]
    assert (config.seed, config.dataset.path) == (7, ["/data/a.csv", f"{tmp_path}/logs/7.csv"])
    assert config.tracking.uri == "postgresql://me:FAKE-pw@db.invalid/mlflow"

    for same in (config, settled_config(config, config), override(config, ["seed=7"], ("seed",))):
        assert "FAKE" not in stored_text(tmp_path, same)
    stored = read_config(tmp_path)
    assert stored.env.kwargs["broker"] == "${env:BROKER}"
    assert stored.dataset.path == ["${env:DATA}/a.csv", f"{tmp_path}/logs/${{env:SEED}}.csv"]
    assert hvd_rl.load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env.kwargs.a=${env:NOT_SET}", "env.kwargs.a: has no value. Set the environment variable NOT_SET"),
        ("env.kwargs.a=${env:A_TOKEN:-x}", "with no spaces and no default"),
        ("env.id=${env:A_TOKEN}", "a run stores this key's value"),
        ("checkpoint.mirror=s3://me:${env:A_TOKEN}@bucket/x", "may hold no password"),
        (f"env.kwargs={{token: {SECRET}, token: {SECRET}}}", "duplicate key"),
        (f"env.kwargs.api_key: {SECRET}", "should have the form key=value"),
        (f"env.wrappers=[{{a:B: null, api_key: {SECRET}}}]", "env.wrappers"),
        (f"env=[{{api_key: {SECRET}}}]", "is a group of settings"),
    ],
)
def test_a_mistake_is_refused_without_quoting_the_secret(setting, message):
    os.environ["A_TOKEN"] = SECRET
    with pytest.raises(hvd_rl.InputError, match=message) as refusal:
        hvd_rl.load_config("cartpole", [setting])
    assert "FAKE" not in str(refusal.value)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key": SECRET},
        {"apiKey": SECRET},
        {"openai_key": SECRET},
        {"db_password": SECRET},
        {"aws_secret_access_key": SECRET},
        {"hf_token": SECRET},
        {"headers": {"Authorization": f"Bearer {SECRET}", "X-Api-Key": SECRET}},
        {"auth": ["me", SECRET]},
        {"credentials": {"login": SECRET}},
        {"model": f"sk-{SECRET}{SECRET}"},
        {"database": f"postgresql://me:{SECRET}@db.invalid/shop"},
        {"queue": f"redis://:a@b/{SECRET}@cache.invalid:6379"},
        {"feed": f"https://feed.invalid/v1?symbol=A&apikey={SECRET}&days=3"},
        {"blob": f"https://store.invalid/a?sv=1&sig={SECRET}"},
        {"odbc": f"Server=db;UID=me;PWD={SECRET};"},
        {"command": f"sim --password {SECRET} --fast"},
        {"braced": f"UID=me;PWD={{a;b}}}}{SECRET}}};Encrypt=yes"},
        {"plant": f"me/{SECRET}@db.invalid:1521/PLANT"},
        {"jdbc": f"jdbc:oracle:thin:me/{SECRET}@//db.invalid/PLANT"},
        {"dsn": f"me/{SECRET}@orcl"},
        {"mysql": f"me:{SECRET}@tcp(db.invalid)/shop"},
        {"proxy": f"me:{SECRET}@proxy.invalid:3128"},
        {"alert_webhook": f"https://chat.invalid/services/T01/{SECRET}{SECRET}"},
        {"notify": f"https://hooks.slack.com/services/T01/B02/{SECRET}"},
        {"header": f"Authorization: Basic {SECRET}"},
        {"lines": [f"Ocp-Apim-Subscription-Key: {SECRET}", "Accept: application/json"]},
        {"pairs": [["X-Api-Key", SECRET], ["Accept", "application/json"]]},
        {"curl": f"curl -H 'X-Auth-Token: {SECRET}' https://feed.invalid"},
        {"account": json.dumps({"user": "me", "password": SECRET})},
    ],
    ids=lambda kwargs: next(iter(kwargs)),
)
def test_a_literal_secret_reaches_the_env_but_no_file_and_a_new_one_is_no_change(tmp_path, kwargs):
    config = load(**kwargs)
    assert config.env.kwargs == kwargs
    assert "FAKE" not in stored_text(tmp_path, config) + masked(config).model_dump_json()
    assert "FAKE" not in masking.scrubbed(f"the env got {kwargs}")

    rotated = load(**json.loads(json.dumps(kwargs).replace("4f9a", "0000")))
    assert experiment_settings(config) == experiment_settings(rotated)
    assert experiment_settings(config) == experiment_settings(read_config(tmp_path))

    with pytest.raises(
        hvd_rl.InputError, match=r"is a secret, which was not stored. Set the .* HVD_RL_ENV_KWARGS_"
    ):
        hvd_rl.load_config(tmp_path / "config.yaml")
    os.environ.update(secret_variables(config))
    assert hvd_rl.load_config(tmp_path / "config.yaml") == config


def test_what_only_looks_like_a_secret_is_stored():
    kwargs = {
        "model": "org/model@main",
        "image": "repo/image@sha256:1234abcd",
        "wallet": "jdbc:oracle:thin:@db.invalid:1521/PLANT",
        "options": '{"key": "observation"}',
        "obs_key": "robot0_eye_in_hand_image",
        "key": "achieved_goal",
        "keys": ["position", "velocity"],
        "max_tokens": 512,
        "pad_token": "<|endoftext|>",
        "token": "X",
        "secret": 42,
        "secret_word": "planets",
        "use_password": False,
        "password_file": "/run/secrets/db",
        "credentials": "service-account.json",
        "filter_pass": "low",
        "server": "http://sim.invalid:8080/users/me@home?level=3",
        "repository": "ssh://git@code.invalid/sim",
        "maze": ["***", "* *"],
        "price": "${price}",
    }
    config = load(**kwargs)
    assert masked(config).env.kwargs == kwargs
    assert {name: experiment_settings(config)[f"env.kwargs.{name}"] for name in kwargs} == kwargs


def test_a_stored_run_reads_the_environment_only_if_it_is_trusted(tmp_path):
    os.environ["CLOUD_KEY"] = SECRET
    write_config(tmp_path, load(server="https://elsewhere.invalid/${env:CLOUD_KEY}"))
    kwargs = override(read_config(tmp_path), ["seed=1"], ("seed",)).env.kwargs
    with pytest.raises(hvd_rl.InputError, match=r"(?s)env\.kwargs\.server .* CLOUD_KEY.*--trust-code"):
        revealed(kwargs, "env.kwargs", tmp_path, trusted=False)
    assert revealed(kwargs, "env.kwargs", tmp_path, trusted=True)["server"].endswith(SECRET)


def test_a_stored_run_cannot_slip_a_reference_into_the_command_that_resumes_it(tmp_path):
    os.environ["CLOUD_KEY"] = SECRET
    text = stored_text(tmp_path, load(server="${env:CLOUD_KEY}"))
    as_if_from_the_preset = text.replace("  - env.kwargs.server\n", "  - seed\n")
    assert as_if_from_the_preset != text
    (tmp_path / "config.yaml").write_text(as_if_from_the_preset)
    assert settled_config(load(), read_config(tmp_path)).env.kwargs == {}


def test_no_secret_names_a_sweeps_folder():
    urls = [f"postgresql://me:{SECRET}@{host}/shop" for host in "ab"]
    grid = expand("cartpole", [f"env.kwargs.database={','.join(urls)}"], seeds=1)
    assert [run.config.env.kwargs["database"] for run in grid.runs] == urls
    assert not any("FAKE" in run.name for run in grid.runs)
    with pytest.raises(hvd_rl.InputError, match="differ only in a secret"):
        expand("cartpole", [f"env.kwargs.api_key={SECRET}-1,{SECRET}-2"], seeds=1)
    os.environ.update(FIRST=f"{SECRET}-1", SECOND=f"{SECRET}-2")
    grid = expand("cartpole", ["env.kwargs.api_key=${env:FIRST},${env:SECOND}"], seeds=1)
    assert [run.config.env.kwargs["api_key"] for run in grid.runs] == [f"{SECRET}-1", f"{SECRET}-2"]


def script_function(source):
    script = {"__name__": "__main__", "functools": functools, "os": os}
    exec(source.replace("SECRET", repr(SECRET)), script)
    return script["make"]


@pytest.mark.parametrize(
    "source",
    [
        "TOKEN = SECRET\ndef make(): return TOKEN",
        "def make(api_key=SECRET): return api_key",
        "make = (lambda password: lambda: password)(SECRET)",
        "make = functools.partial(lambda api_key: api_key, api_key=SECRET)",
        "SETTINGS = {'broker': {'token': SECRET}}\ndef make(): return SETTINGS['broker']['token']",
        "URL = 'mysql://me:' + SECRET + '@db'\ndef make(): return URL[11:-3]",
        "os.environ['BROKER_TOKEN'] = value = SECRET\ndef make(): return value",
    ],
)
def test_a_secret_that_a_scripts_code_uses_is_not_in_its_file(source):
    reference = hvd_rl.load_config("cartpole", {"env.factory": script_function(source)}).env.factory
    (data,) = read_code(reference).files.values()
    assert b"FAKE" not in data + base64.b64decode(data.split(b'"""')[3])
    assert read_code(reference).private == {"from_python.py"}

    variables = {name: os.environ.pop(name) for name, value in list(os.environ.items()) if SECRET in value}
    with pytest.raises(hvd_rl.InputError, match=f"Set the environment variable {next(iter(variables))}"):
        load_callable(reference, "env.factory")
    os.environ.update(variables)
    assert load_callable(reference, "env.factory")() == SECRET


def test_two_functions_with_secrets_of_one_name_each_keep_their_own():
    sources = [f"PASSWORD = SECRET + '{number}'\ndef make(): return PASSWORD" for number in "12"]
    configs = [hvd_rl.load_config("cartpole", {"env.factory": script_function(text)}) for text in sources]
    assert [load_callable(config.env.factory, "key")() for config in configs] == [f"{SECRET}1", f"{SECRET}2"]


def test_the_copy_of_a_private_file_is_private_also_if_it_was_closed_later(tmp_path):
    (tmp_path / "vault").mkdir(mode=0o700)
    for name, text in {"sim.py": "import login, vault.keys", "login.py": "", "vault/keys.py": ""}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o644)

    def private_copies():
        code = read_code(f"{tmp_path}/sim.py:make")
        keep_copy(tmp_path, code)
        return {name for name in code.files if is_private_copy(tmp_path, f"code/{code.digest}/{name}")}

    assert private_copies() == {"vault/keys.py"}
    (tmp_path / "login.py").chmod(0o640)
    assert private_copies() == {"vault/keys.py", "login.py"}
