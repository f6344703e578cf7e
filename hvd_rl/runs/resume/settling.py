"""Settles a job's config: a run that goes on keeps the values that its preset and the defaults had when it began.

So the command that began a run still means that run after an upgrade has retuned the preset. A key that the user
sets is never replaced, and an override that is left out falls back to the preset's earlier value, so that
`plan_resume` still sees a change.
"""

import json
from dataclasses import replace
from typing import Any

from hvd_rl.agents.adapting import units_of_warm_start
from hvd_rl.agents.configuring import with_values
from hvd_rl.config.comparing import changed_values
from hvd_rl.config.keys import flat_settings, open_key_of
from hvd_rl.config.provenance import Origin
from hvd_rl.config.secrets import masked
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.masking import REFERENCE
from hvd_rl.runs import migrations

_NEVER_KEPT = (
    # The folder may be somebody else's, so it never chooses a program, a path or an address.
    "actors.python",
    "agent.initial_weights",
    "dataset.path",
    "dataset.cache_folder",
    "checkpoint.mirror",
    "tracking.",
    # A job needs these before its ranks can agree on what the run holds.
    "cluster.",
    "train.max_seconds",
    "train.eager",
)
# What a network is built from.
NETWORK_KEYS = (
    "agent.network",
    "agent.hidden_units",
    "agent.feature_bins",
    "agent.rewards_by_ending",
    "agent.layer_norm",
    "agent.standardize",
    "agent.fit_units",
    "agent.shared_torso",
    "agent.head",
    "agent.atoms",
    "agent.dueling",
    "agent.noisy",
    "agent.value_rescaling",
    "agent.memory",
    "agent.memory_units",
    "agent.memory_inputs",
)
_PLACE = "preset or default, when the run began"


def settle_config(given: Config, begun: Config | None, warm_start: Config | None) -> Config:
    """Returns the config that the job runs with, and that nothing changes afterwards.

    `begun` is the stored config of the run that goes on, and `warm_start` that of `agent.initial_weights`.
    """
    if begun:
        settled = _with_values_of_run(given, begun)
    elif warm_start:
        settled = _with_network_of_run(given, warm_start)
    else:
        return given
    return settled.with_provenance(replace(settled.provenance, references=given.provenance.references))


def describe_kept(given: Config, settled: Config) -> str:
    """Returns the values that settling has put in, such as `agent.gamma=0.99`."""
    now = flat_settings(masked(settled))
    kept = changed_values(flat_settings(masked(given)), now)
    return ", ".join(f"{key}={json.dumps(now[key])}" for key in kept if key in now)


def _with_values_of_run(given: Config, stored: Config) -> Config:
    given = migrations.with_stored_env_kwargs(given, stored)
    origin = stored.provenance.origin
    try:
        return with_values(given, _retuned_values(given, stored), _PLACE, origin)
    except InputError:  # today's overrides do not fit those values, and comparing the settings will show them
        return with_values(given, {}, _PLACE, origin)


def _with_network_of_run(given: Config, stored: Config) -> Config:
    """A warm start keeps only the network's shape, since its weights fit no other."""
    stored_values = flat_settings(stored)
    kept = {
        key: value
        for key, value in _retuned_values(given, stored).items()
        if key in NETWORK_KEYS and value == stored_values.get(key, ...) and value is not ...
    }
    if flat_settings(given).get("agent.shared_torso", False) is None:  # the user has left that open
        kept["agent.shared_torso"] = stored_values.get("agent.shared_torso")
    kept |= units_of_warm_start(given, stored)
    origin = given.provenance.origin
    if origin:
        origin = replace(origin, inherited=origin.inherited | kept)
    try:
        return with_values(given, kept, _PLACE, origin)
    except InputError:
        return given


def _retuned_values(given: Config, stored: Config) -> dict[str, Any]:
    """Returns the earlier values of the keys that the user has left alone and that mean something else today.

    A value of `...` stands for a key that was not set then.
    """
    today = given.provenance.origin
    if today is None:
        return {}
    values_now = flat_settings(given)
    values_stored = flat_settings(stored)
    then = stored.provenance.origin or migrations.assumed_origin(today, values_stored)
    if then is None or then.preset != today.preset:
        return {}
    retuned = {}
    for key in {**values_now, **values_stored}:
        value = values_now.get(key, ...)
        earlier = then.inherited.get(key, ...)
        differs = value != earlier and value != values_stored.get(key, ...)
        if differs and not _is_users_choice(key, value, today) and _may_keep(key, earlier):
            retuned[key] = earlier
    return retuned


def _is_users_choice(key: str, value: Any, origin: Origin) -> bool:
    """A value that is not the inherited one follows from something that the user set, such as `env.factory`."""
    return key in origin.given or open_key_of(key) in origin.given or value != origin.inherited.get(key, ...)


def _may_keep(key: str, value: Any) -> bool:
    names_code = open_key_of(key) is None and ":" in str(value)
    reads_environment = REFERENCE.search(str(value))
    return not names_code and not reads_environment and not key.startswith(_NEVER_KEPT)
