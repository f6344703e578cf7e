"""What a run depends on besides its settings and its dataset: its code, and the files and variables in its arguments.

Checkpoints and summaries hold their digests by such names as `code:env.factory`, `file:env.kwargs.map=city.json` and
`variable:env.kwargs.level=LEVEL`. Each name has a list, since hosts may differ. An empty list marks a path that the
run writes itself, which is no input.
"""

import contextlib
import glob
import hashlib
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.config.keys import ARGUMENT_KEYS
from hvd_rl.config.secrets import Names, as_written, is_secret_reference, leaves, own_name, secret_name
from hvd_rl.config.settings import Config
from hvd_rl.datasets.fingerprint import whole_digest
from hvd_rl.masking import MASK, REFERENCE, is_secret, name_words, names_secret, replace_inner_secrets
from hvd_rl.runs.code import named_code

Digests = Mapping[str, list[str]]

# Arguments with these words in their names say where something is written, or how to log in.
_NO_INPUT_WORDS = frozenset(["out", "output", "outfile", "outdir", "save", "dump", "results", "key", "cert"])
_NO_INPUT_FOLDER = re.compile(r"log|tmp|temp|scratch|cache|work|record|video|monitor|result|checkpoint|run")
_FOLDER_NAME = re.compile(r"dir|folder|path|root|data")
_PATH_LIKE = re.compile(r"/|\.[A-Za-z]\w*$")
_MAX_PATH_LENGTH = 1024
_MAX_FILES = 100_000
_MAX_FILES_READ = 1_000  # more than these are known by their names and sizes


class _FileState(NamedTuple):
    path: str
    size: int
    modified_ns: int


class Inputs:
    """One rank's inputs. Make it before any env, so that it can tell which files the envs write."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._paths: dict[str, str] = {}  # as the arguments give them, by name
        self._variables: dict[str, str] = {}  # their values, by name
        for key in ARGUMENT_KEYS:
            for names, leaf in leaves(config.value(key), (key,)):
                if isinstance(leaf, str | PurePath):
                    self._note_argument(names, str(leaf))
        self._states_at_start = {name: _file_states(path) for name, path in self._paths.items()}
        self._digests: dict[str, list[str]] = {}
        self._stored: Digests = {}
        # A learner sets this to what returns `here` of each acting rank, after `continue_from` there.
        self.of_acting_ranks: Callable[[Digests], list[Digests]] = lambda stored: []

    def _note_argument(self, names: Names, text: str) -> None:
        words = name_words(own_name(names)).split("_")
        is_wrapper_itself = names[0] == "env.wrappers" and len(names) == 2
        if is_wrapper_itself or _NO_INPUT_WORDS.intersection(words) or any(map(names_secret, words)):
            return
        key = ".".join(name for name in names if ":" not in name)
        written = as_written(names, text, self._config.provenance.references)
        variables = REFERENCE.findall(written)
        is_literal_secret = not variables and is_secret(secret_name(names), text)
        if not is_literal_secret and _may_name_input(text, "_".join(words)):
            self._paths[f"file:{key}={written}"] = text
        if not os.path.exists(text):  # noqa: PTH110 (pathlib's check raises on a very long name)
            for variable in variables:
                if variable in os.environ and not is_secret_reference(names, variable):
                    self._variables[f"variable:{key}={variable}"] = os.environ[variable]

    def read(self) -> None:
        """Computes the digests, which takes as long as reading the files does."""
        digests = {f"code:{key}": [code.meaning] for key, code in named_code(self._config).items()}
        for name, states in self._states_at_start.items():
            digests[name] = []
            with contextlib.suppress(OSError):  # the code that needs the file will report it
                if states:
                    digests[name] = [_files_digest(states)]
        for name, value in self._variables.items():
            digests[name] = [_variable_digest(name, value)]
        self._digests = digests

    def continue_from(self, stored: Digests) -> None:
        """Learns from an earlier job which paths are the run's own output."""
        self._stored = stored
        self._digests |= {name: [] for name in self._paths if stored.get(name) == []}

    def here(self) -> dict[str, list[str]]:
        """Returns this rank's digests. A file that has changed since the job began is taken for the job's output."""
        for name, path in self._paths.items():
            if self._digests[name] and _file_states(path) != self._states_at_start[name]:
                self._digests[name] = []
        return dict(self._digests)

    def of_job(self, ranks: Ranks) -> dict[str, list[str]]:
        """Returns the digests of all ranks, which call this together."""
        by_rank = ranks.gather(self.here()) + self.of_acting_ranks(self._stored)
        names = sorted({name for digests in by_rank for name in digests})
        return {name: sorted({one for digests in by_rank for one in digests.get(name, [])}) for name in names}


def _may_name_input(text: str, name: str) -> bool:
    """Returns whether an argument may name files that its code reads. A word such as `train` is a folder by chance."""
    if not text or len(text) > _MAX_PATH_LENGTH or "://" in text or not text.isprintable():
        return False
    path = os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112
        holds_working_folder = Path.cwd().is_relative_to(os.path.realpath(path))
        is_meant = "/" in text or _FOLDER_NAME.search(name)
        return bool(is_meant) and not holds_working_folder and not _NO_INPUT_FOLDER.search(name)
    has_secret = replace_inner_secrets(text, lambda *_: MASK) != text
    return os.path.isfile(path) or (bool(_PATH_LIKE.search(text)) and not has_secret)  # noqa: PTH113


def _file_states(text: str) -> list[_FileState]:
    """Returns the regular files that a path, a folder or a glob names. It returns none if they are too many."""
    paths = list(itertools.islice(_named_paths(os.path.expanduser(text)), _MAX_FILES + 1))  # noqa: PTH111
    if len(paths) > _MAX_FILES:
        return []
    states = []
    for path in sorted(paths):
        with contextlib.suppress(OSError):
            status = os.stat(path)  # noqa: PTH116
            if stat.S_ISREG(status.st_mode):
                states.append(_FileState(path, status.st_size, status.st_mtime_ns))
    return states


def _named_paths(path: str) -> Iterator[str]:
    if os.path.isdir(path):  # noqa: PTH112
        inside = glob.iglob(f"{glob.escape(path)}/**", recursive=True)  # noqa: PTH207 (skips hidden files)
        yield from (file for file in inside if "__pycache__" not in file)
    elif os.path.exists(path):  # noqa: PTH110
        yield path
    else:
        yield from glob.iglob(path)  # noqa: PTH207


def _files_digest(states: list[_FileState]) -> str:
    digest = hashlib.sha256()
    for state in states:
        file = Path(state.path)
        name = file.name if len(states) > 1 else ""
        contents = whole_digest(file) if len(states) <= _MAX_FILES_READ else b""
        digest.update(repr((name, state.size, contents)).encode())
    return digest.hexdigest()[:16]


def _variable_digest(name: str, value: str) -> str:
    """The value may be a secret after all, so its digest is slow to compute, and too short to confirm a guess."""
    value = replace_inner_secrets(value, lambda *_: MASK)
    return hashlib.scrypt(os.fsencode(value), salt=name.encode(), n=1 << 14, r=8, p=1, dklen=2).hex()
