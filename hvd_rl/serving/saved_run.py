"""A run folder, opened to use its policy. Code that its config names is imported only when trusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.devices import Placement, claim_device
from hvd_rl.cluster.host import usable_cores
from hvd_rl.cluster.launcher import local_rank
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError
from hvd_rl.loading import override
from hvd_rl.runs.code import FOLDER, in_copy, preferring, read_code
from hvd_rl.runs.config_file import read_config
from hvd_rl.runs.policy_file import PolicyFile, policy_path, read_policy
from hvd_rl.storage.downloads import Downloads
from hvd_rl.urls import url_of

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_CODE_KEYS = ("agent.name", "agent.network", "env.factory", "env.id")
_CHANGEABLE = ("seed", "env.", "evaluation.", "actors.", "dataset.", "cluster.")


@dataclass(frozen=True)
class SavedRun:
    path: Path
    config: Config
    policy: PolicyFile
    untrusted: dict[str, str]  # code that the folder names, by key

    def claim_device(self) -> Placement:
        """For a command, which has its process to itself."""
        cluster = self.config.cluster
        return claim_device(
            local_rank(), cluster.threads or usable_cores(), deterministic=cluster.deterministic
        )

    def network(self) -> "Network":
        self._require_trust("agent.name", "agent.network")
        claim_device(local_rank())
        copies = {key: copy for key in ("agent.name", "agent.network") if (copy := self._copy_to_use(key))}
        named = {
            key.removeprefix("agent."): in_copy(copy, self.config.value(key)) for key, copy in copies.items()
        }
        with preferring(list(copies.values())):
            agent = make_agent(self.config.agent.model_copy(update=named))
            network = agent.network(self.policy.task, self.policy.frame_stack)
        if copies:  # a layer may import when it is called
            network.features = preferring(list(copies.values()))(network.features)  # type: ignore[method-assign]
        network.load_state_dict(self.policy.weights_for(network), str(self.path))
        return network

    def recipe(self, *, in_actors: bool = True) -> EnvRecipe:
        """Of the evaluation env."""
        if not self.config.env.given:
            raise InputError(
                f"{self.path}: was trained without an env. On the command line, add one such as "
                "env.id=CartPole-v1; evaluate can also use a log, with --dataset."
            )
        self._require_trust(
            "env.factory", "env.id", *self.config.wrapper_keys, *["actors.python"] * in_actors
        )
        recipe = env_recipe(self.config, evaluation=True)
        for key, reference in recipe.code.items():
            if copy := self._copy_to_use(key):
                recipe = recipe.with_code(key, in_copy(copy, reference))
        return recipe

    def _copy_to_use(self, key: str) -> Path | None:
        """The run's copy stands in for code that is gone, and for a network's that has changed."""
        stored, reference = self.policy.code.get(key, ""), self.config.value(key) or ""
        if not stored.isalnum() or ":" not in reference or self.config.place(key).startswith("command line:"):
            return None
        today, copy = read_code(reference), self.path.absolute() / FOLDER / stored
        if today and today.digest == stored:
            return None
        changed = f"{key}: the code of {reference} has changed since {self.path} was trained."
        if today and key.startswith("env."):
            Console().warn(f"{changed} Today's env is used; the run's copy of the earlier one is in {copy}.")
            return None
        if today and not copy.is_dir():
            raise InputError(f"{changed} Its copy, {copy}, is missing. Restore one of the two.")
        if today:
            Console().warn(f"{changed} The run's copy is used, from {copy}.")
        return copy if copy.is_dir() else None

    def _require_trust(self, *keys: str) -> None:
        for key in self.untrusted.keys() & keys:
            raise InputError(
                f"{self.path / 'config.yaml'}: {key} names code to run: {self.untrusted[key]}\n"
                "If you trust it, pass --trust-code (in Python, trust_code=True)."
            )


def local_run(run: Path, *, best: bool = False) -> Path:
    """For a URL, this host's copy of what using the policy needs."""
    url = url_of(run)
    if url is None or url.startswith("file://"):
        return Path(url.removeprefix("file://")) if url else run.expanduser()
    downloads = Downloads(url)
    if url.endswith(("policy.npz", "/config.yaml")):
        raise InputError(f"{url}: is one file of a run. Name the run's folder: {url.rpartition('/')[0]}")
    for name in ("config.yaml", policy_path(run, best=best).name, "summary.json", FOLDER):
        if not downloads.fetch(f"{downloads.name}/{name}".lstrip("/")) and name.endswith((".yaml", ".npz")):
            raise InputError(f"{url}: has no {name}. A run's mirror gets the policies with its checkpoints.")
    return downloads.path


def open_run(
    run: Path, overrides: Sequence[str] = (), *, best: bool = False, trust_code: bool = False
) -> SavedRun:
    """Code named in `overrides` is the user's own, and needs no trust."""
    run = local_run(run, best=best)
    config = override(read_config(run), overrides, _CHANGEABLE)
    policy = read_policy(policy_path(run, best=best))
    if config.env.frame_stack not in (None, policy.frame_stack):
        raise InputError(f"{config.place('env.frame_stack')}: this policy sees {policy.frame_stack} frames.")
    keys = *_CODE_KEYS, *config.wrapper_keys
    named = {key: config.value(key) for key in keys if ":" in (config.value(key) or "")}
    if config.actors.python:
        named["actors.python"] = config.actors.python
    stored = {key: value for key, value in named.items() if not config.place(key).startswith("command line:")}
    return SavedRun(run, config, policy, {} if trust_code else stored)
