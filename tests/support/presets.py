import re

from hvd_rl import loading
from hvd_rl.config.keys import flatten
from hvd_rl.config.yaml_text import format_yaml, read_yaml


def retune(monkeypatch, folder, preset, values):
    """As a later release might."""
    files, file = loading.preset_files(), folder / f"retuned-{preset}.yaml"
    data = read_yaml(files[preset])
    parent = {"extends": data.pop("extends", None)}
    file.write_text(format_yaml(parent | {str(k): v for k, v in flatten(data, preset).items()} | values))
    monkeypatch.setattr(loading, "preset_files", lambda: files | {preset: file})


def env_for(preset):
    """The override that a preset for an env of one's own needs."""
    needs_env = re.search("set (env.id or )?env.factory", loading.preset_files()[preset].read_text())
    return ["env.id=Any-v0"] if needs_env else []
