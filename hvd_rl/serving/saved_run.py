"""A run folder, opened to use its policy. Code that its config names is imported only when trusted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.devices import Placement, claim_device
from hvd_rl.cluster.host import usable_cores
from hvd_rl.cluster.launcher import local_rank
from hvd_rl.config.secrets import revealed
from hvd_rl.config.settings import Config
from hvd_rl.console import Console
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError
from hvd_rl.loading import override
from hvd_rl.masking import names_secret
from hvd_rl.runs.code import CODE_FOLDER, importing_from_copies, read_code, reference_in_copy
from hvd_rl.runs.config_file import read_config
from hvd_rl.runs.policy_file import PolicyFile, policy_path, read_policy
from hvd_rl.runs.remote_sync.layout import SEEN_EPISODES
from hvd_rl.serving.feature_checks import FeatureChecks
from hvd_rl.serving.feature_ranges import named_elements, ranges_from_moments, stored_ranges
from hvd_rl.serving.table_inputs import TableReader
from hvd_rl.serving.waivers import Waivers
from hvd_rl.storage.downloads import Downloads
from hvd_rl.urls import url_of

if TYPE_CHECKING:
    from hvd_rl.networks.network import Network

_AGENT_CODE_KEYS = ("agent.name", "agent.network")
_AGENT_ARGUMENTS = ("kwargs", "network_kwargs")
_ENV_CODE_KEYS = ("env.factory", "env.id")
# The keys that a command may override. The others describe the trained policy.
_CHANGEABLE = ("seed", "env.", "evaluation.", "actors.", "dataset.", "cluster.")


@dataclass(frozen=True)
class SavedRun:
    """A run's config and one of its policies, from which its network and its env can be built."""

    path: Path
    config: Config
    policy: PolicyFile
    untrusted: dict[str, str]  # by key, the code that the folder names and that may not be run
    trust_code: bool = False  # also lets it read the environment variables that its config refers to

    @property
    def has_other_env(self) -> bool:
        """Whether the command line names the env, or says what the policy sees of it."""
        keys = (*_ENV_CODE_KEYS, "env.wrappers", "env.ignore_keys", "env.vectorized")
        return any(_is_from_command_line(self.config, key) for key in keys)

    @property
    def may_have_memory(self) -> bool:
        """An agent of the user's tells only once its network is built."""
        return self.config.agent.recurrent or self.config.agent.is_plug_in

    def claim_device(self) -> Placement:
        """Sets up TensorFlow by the run's `cluster` keys, for a command that has its process to itself."""
        cluster = self.config.cluster
        return claim_device(
            local_rank(), cluster.threads or usable_cores(), deterministic=cluster.deterministic
        )

    def network(self) -> "Network":
        """Returns a new network with the policy's weights, built by the code that it was trained with."""
        self._require_trust(_AGENT_CODE_KEYS)
        claim_device(local_rank())
        copies = []
        settings = {
            name: self.revealed(value, f"agent.{name}")
            for name, value in self.config.agent
            if name in _AGENT_ARGUMENTS or names_secret(name)
        }
        for key in _AGENT_CODE_KEYS:
            copy = self._copy_to_use(key)
            if copy:
                copies.append(copy)
                settings[key.removeprefix("agent.")] = reference_in_copy(copy, self.config.value(key))
        with importing_from_copies(copies):
            agent = make_agent(self.config.agent.model_copy(update=settings))
            network = agent.network(self.policy.task, self.policy.frame_stack)
        if copies:  # a layer may import when it is called
            network.features = importing_from_copies(copies)(network.features)  # type: ignore[method-assign]
        network.load_state_dict(self.policy.weights_for(network), str(self.path))
        network.calibration = (self.policy.picked or {}).get("calibration")
        return network

    def feature_checks(
        self, network: Callable[[], "Network"], waivers: Waivers, *, by_name: bool
    ) -> FeatureChecks:
        """Returns the checks of the policy's features, in columns `by_name` or else in vectors.

        A policy that keeps no ranges has only its mean and deviation. Those tell a column in another unit, but
        are too coarse to judge the stream of vectors from an env by.
        """
        spec = self.policy.task.observation
        ranges = stored_ranges(self.policy.feature_ranges)
        features = named_elements(spec) if ranges else spec.features
        has_numbers = any(not feature.categories for feature in features)
        if (
            by_name
            and has_numbers
            and not ranges
            and self.policy.frame_stack == 1
            and network().standardizers
        ):
            standardizer = network().standardizers[0]
            ranges = ranges_from_moments(features, standardizer.shift.numpy(), 1 / standardizer.scale.numpy())
        return FeatureChecks(features, ranges, waivers.accept, of_table=bool(spec.features))

    def table_reader(self, waivers: Waivers, network: Callable[[], "Network"]) -> TableReader:
        return TableReader(
            self.policy.task,
            self.config.dataset.columns,
            self.feature_checks(network, waivers, by_name=True),
            mask_optional=waivers.mask_optional,
            log_columns=self.policy.log_columns,
        )

    def recipe(self, kwargs: Mapping[str, Any] | None = None, *, in_actors: bool = True) -> EnvRecipe:
        """Returns the evaluation env's recipe, with more `kwargs`. If `in_actors`, `actors.python` will run it."""
        if not self.config.env.given:
            raise InputError(
                f"{self.path}: was trained without an env. On the command line, add one such as "
                "env.id=CartPole-v1; evaluate can also use a log, with --dataset."
            )
        self._require_trust([*_ENV_CODE_KEYS, *self.config.wrapper_keys])
        if in_actors:
            self._require_trust(["actors.python"])
        recipe = env_recipe(self.config, evaluation=True)
        given = dict(kwargs or {})
        stored = {name: value for name, value in recipe.kwargs.items() if name not in given}
        recipe = replace(
            recipe,
            kwargs=self.revealed(stored, "env.kwargs") | given,
            wrappers=self.revealed(recipe.wrappers, "env.wrappers"),
        )
        for key, reference in recipe.code.items():
            copy = self._copy_to_use(key)
            if copy:
                recipe = recipe.with_code(key, reference_in_copy(copy, reference))
        return recipe

    def revealed(self, value: Any, key: str) -> Any:
        """Returns the value of a key with the secrets that the run did not store, read from the environment."""
        return revealed(value, key, self.path, trusted=self.trust_code)

    def _copy_to_use(self, key: str) -> Path | None:
        """Returns the run's copy of the code that `key` names, or None if today's code is to be used.

        The copy stands in for any code that is gone, and for an agent's or a network's that has changed.
        """
        trained_digest = self.policy.code.get(key, "")
        reference = self.config.value(key) or ""
        # The digest comes from a file and becomes part of a path, so it has to be a plain word.
        if not trained_digest.isalnum() or ":" not in reference or _is_from_command_line(self.config, key):
            return None
        copy = self.path.absolute() / CODE_FOLDER / trained_digest
        current_code = read_code(reference)
        if current_code is None:
            return copy if copy.is_dir() else None
        if current_code.digest == trained_digest:
            return None
        changed = f"{key}: the code of {reference} has changed since {self.path} was trained."
        if key.startswith("env."):
            Console().warn(f"{changed} Today's env is used; the run's copy of the earlier one is in {copy}.")
            return None
        if not copy.is_dir():
            raise InputError(f"{changed} Its copy, {copy}, is missing. Restore one of the two.")
        Console().warn(f"{changed} The run's copy is used, from {copy}.")
        return copy

    def _require_trust(self, keys: Sequence[str]) -> None:
        for key in keys:
            if key in self.untrusted:
                raise InputError(
                    f"{self.path / 'config.yaml'}: {key} names code to run: {self.untrusted[key]}\n"
                    "If you trust it, pass --trust-code (in Python, trust_code=True)."
                )


def open_run(
    run: Path, overrides: Sequence[str] = (), *, best: bool = False, trust_code: bool = False
) -> SavedRun:
    """Reads a run's config and its latest or best policy, from a folder or a URL. It runs none of its code."""
    run = local_run(run, best=best)
    config = override(read_config(run), overrides, _CHANGEABLE)
    policy = read_policy(policy_path(run, best=best))
    if config.env.frame_stack not in (None, policy.frame_stack):
        raise InputError(f"{config.place('env.frame_stack')}: this policy sees {policy.frame_stack} frames.")
    return SavedRun(
        run,
        config,
        policy,
        untrusted={} if trust_code else _code_named_by_folder(config),
        trust_code=trust_code,
    )


def local_run(run: Path, *, best: bool = False) -> Path:
    """Returns the run's folder on this host. For a URL, it downloads what using the policy needs."""
    url = url_of(run)
    if url is None:
        return run.expanduser()
    if url.startswith("file://"):
        return Path(url.removeprefix("file://"))
    downloads = Downloads(url)
    if url.endswith(("policy.npz", "/config.yaml")):
        raise InputError(f"{url}: is one file of a run. Name the run's folder: {url.rpartition('/')[0]}")
    required = ("config.yaml", policy_path(run, best=best).name)
    for name in (*required, "summary.json", SEEN_EPISODES, CODE_FOLDER):
        exists = downloads.fetch(f"{downloads.name}/{name}".lstrip("/"))
        if not exists and name in required:
            raise InputError(f"{url}: has no {name}. A run's mirror gets the policies with its checkpoints.")
    return downloads.path


def _code_named_by_folder(config: Config) -> dict[str, str]:
    """Returns, by key, the code that needs trust. What the command line names is the user's own, and needs none."""
    code = {}
    for key in (*_AGENT_CODE_KEYS, *_ENV_CODE_KEYS, *config.wrapper_keys):
        reference = config.value(key) or ""
        if ":" in reference:
            code[key] = reference
    if config.actors.python:
        code["actors.python"] = config.actors.python
    return {key: reference for key, reference in code.items() if not _is_from_command_line(config, key)}


def _is_from_command_line(config: Config, key: str) -> bool:
    return config.place(key).startswith("command line:")
