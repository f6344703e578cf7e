"""Adapts a preset to what it was not written for: another env, or a start from a trained policy."""

from dataclasses import replace
from typing import Any

from hvd_rl.agents.configuring import agent_rules
from hvd_rl.config.keys import KEYS, flat_settings
from hvd_rl.config.layers import DEFAULT_AGENT, Layer, merge
from hvd_rl.config.settings import Config

_RANGE = ("agent.value_min", "agent.value_max")
# A preset's values of these are right only for the env that it names.
_TUNED_TO_ENV = ("agent.fit_units", "agent.cut_returns", *_RANGE)
_ATARI = "ALE"
_INITIAL_EPSILON = "exploration.initial_epsilon"
_FINAL_EPSILON = "exploration.final_epsilon"


def adapted_layers(layers: list[Layer]) -> list[Layer]:
    """Returns the layers of a config, with the presets' part of them adapted. What the user set stays."""
    values = merge(layers, agent_rules)
    presets = [layer for layer in layers if layer.preset]
    outdated = _outdated_keys(merge(presets), values)
    layers = [_without(outdated, layer) if layer.preset else layer for layer in layers]
    set_by_user = {key for layer in layers if not (layer.preset or layer.is_stored) for key in layer.values}
    is_warm_start = values.get("agent.initial_weights") and "agent.initial_weights" in set_by_user
    if is_warm_start and _INITIAL_EPSILON not in set_by_user:
        layers = [*layers, _exploring_gently(values, presets)]
    return layers


def _outdated_keys(preset: dict[str, Any], values: dict[str, Any]) -> tuple[str, ...]:
    """Returns the keys whose values in the `preset` do not suit the env and the discount among the final `values`.

    The envs of one namespace, such as `MinAtar/`, are one benchmark. An Atari preset always keeps its paper's
    settings, because a factory or a wrapper may well give it an Atari game.
    """
    benchmark = _benchmark(preset.get("env.id"))
    if benchmark in (None, _ATARI):
        return ()
    is_replaced = values.get("env.factory") or _benchmark(values.get("env.id")) not in (benchmark, None)
    if is_replaced or values.get("env.wrappers"):
        return _TUNED_TO_ENV
    return _RANGE if values.get("agent.gamma") != preset.get("agent.gamma") else ()


def _benchmark(env_id: object) -> str | None:
    return None if env_id is None else str(env_id).partition("/")[0]


def _without(keys: tuple[str, ...], layer: Layer) -> Layer:
    return replace(layer, values={key: value for key, value in layer.values.items() if key not in keys})


def _exploring_gently(values: dict[str, Any], presets: list[Layer]) -> Layer:
    """Returns a layer that begins at the final epsilon. Random actions would train the policy's skill away."""
    agent_defaults = agent_rules(values.get("agent.name", DEFAULT_AGENT)).defaults
    final_epsilon = {**agent_defaults, **values}.get(_FINAL_EPSILON, KEYS[_FINAL_EPSILON].default)
    preset = presets[-1].preset if presets else None
    return Layer("preset for a warm start", {_INITIAL_EPSILON: final_epsilon}, preset)


def units_of_warm_start(given: Config, source: Config) -> dict[str, Any]:
    """Returns the settings that a run takes from the one whose weights it starts from, as those are in its units."""
    keys = ["agent.fit_units"]
    if not source.agent.fit_units:
        keys += ["agent.normalize_rewards", *_RANGE]
    there = flat_settings(source)
    here = flat_settings(given)
    set_by_user = given.provenance.origin.given if given.provenance.origin else here
    return {key: there[key] for key in keys if key in there and key in here and key not in set_by_user}
