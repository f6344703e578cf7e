"""Brings each host's run folder up to the mirror: the small files at once, and the rest as ranks ask for them."""

import contextlib
import hashlib
import itertools
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.atomic import write_whole
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.console import Console
from hvd_rl.errors import InputError, JobError, ReportedError
from hvd_rl.runs import config_file
from hvd_rl.runs.array_files import FileEntry, pack, unpack, write_entry
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync import contents
from hvd_rl.runs.remote_sync.contents import Contents
from hvd_rl.storage.remote_folder import RemoteFolder, in_parallel

_ELSEWHERE = "Give this run a checkpoint.mirror of its own"


class Restorer:
    """All ranks make it, and call each method, together. Making it reads the mirror, and writes nothing."""

    def __init__(
        self, remote: RemoteFolder, folder: RunFolder, coordinator: Coordinator, console: Console
    ) -> None:
        self._remote, self._folder, self._coordinator, self._console = remote, folder, coordinator, console
        self._ranks = ranks = coordinator.ranks
        own = coordinator.run_in_background(lambda: self._survey() if ranks.rank == 0 else None)
        found, stored, self._outage = ranks.gather(own)[0]
        self.seen = Contents.from_json(found) if found else None  # None if the mirror cannot be read
        self.stored_config: dict[str, Any] | None = stored  # as `config_file.to_data` returns it

    def _survey(self) -> list[Any]:
        try:
            seen = Contents.read(self._remote)
            return [seen.to_json(), self._read_config() if seen.trained else None, None]
        except ReportedError as error:
            return [None, None, [isinstance(error, InputError), str(error)]]

    def _read_config(self) -> dict[str, Any] | None:
        data = self._remote.read("config.yaml") or b""
        with tempfile.TemporaryDirectory() as name, contextlib.suppress(InputError):
            Path(name, "config.yaml").write_bytes(data)
            return config_file.to_data(config_file.read_config(Path(name)))
        return None

    @property
    def oldest(self) -> int:
        """A host may have still older checkpoints, but falling back on one would undo what the mirror holds."""
        return min(contents.committed_numbers(self.seen.files)) if self.seen and self.seen.newest else 0

    def restore(
        self, require_same: Callable[[dict[str, Any]], None], require_usable: Callable[[], object]
    ) -> None:
        """`require_same` refuses another experiment's settings, and `require_usable` a folder that is no run."""
        coordinator, folder, seen = self._coordinator, self._folder, self.seen
        own = coordinator.run_here(lambda: manifests.newest(folder.checkpoints) if folder.is_owner else None)
        everyone = self._ranks.gather([folder.is_owner, own and own.model_dump()])
        local = [data and Manifest(**data) for owner, data in everyone if owner]
        if seen is None:
            if not local[0] or not all(manifests.same(manifest, local[0]) for manifest in local):
                self._fail_for_outage()
            self._console.warn(f"The mirror is delayed. {self._outage[1]} The run goes on from its folder.")
            return
        if seen.vacant:
            return
        coordinator.run_here(
            lambda: self._require_same_run(seen, [manifest for manifest in local if manifest])
        )
        if not (seen.newest or seen.status == "finished"):
            if not any(local) and seen.record:
                coordinator.run_here(lambda: require_same(seen.record.settings))  # type: ignore[union-attr]
            return
        current = [seen.is_held_by(manifest) for manifest in local]
        takes_over = self._ranks.rank == 0 and current[0]
        coordinator.run_in_background(
            lambda: self._fetch_metrics(seen, own) if own and takes_over else None, stoppable=False
        )
        if all(current):
            return
        if not any(current):
            source = seen.newest or seen.record
            coordinator.run_here(lambda: require_same(source.settings) if source else None)
        ahead = any(not manifests.same(one, seen.newest) for one in itertools.compress(local, current))
        behind = folder.is_owner and not seen.is_held_by(own)
        files = self._common_files(seen, with_summary=not ahead)
        coordinator.run_here(
            lambda: self._require_replaceable(files, require_usable) if behind and not own else None
        )
        forked = behind and own and seen.newest and not seen.newest.follows(own)
        for aside in filter(
            None, self._ranks.gather(coordinator.run_here(self._set_aside if forked else str))
        ):
            self._console.warn(
                f"The run went on in the mirror without this folder's last checkpoints. They are now in {aside}."
            )
        coordinator.run_here(lambda: self._write(files) if behind else None)
        self._console.say(f"fetching the run from {self._remote.url}")

    def _fetch_metrics(self, seen: Contents, own: Manifest) -> None:
        """Only rank 0's host writes them, and another host may have had that place until now."""
        file = self._folder.path / "metrics.jsonl"
        local = file.read_bytes() if file.exists() else b""
        lacks_lines = local.count(b"\n") < own.metrics_lines or manifests.same(own, seen.newest)
        if lacks_lines and len(local) < (seen.files.get(file.name) or 0):
            others = [name for name in seen.files if name.startswith(("tensorboard/", "tracking.json"))]
            for name in [*others, file.name]:
                if (data := self._remote.read(name)) is not None:
                    (self._folder.path / name).parent.mkdir(exist_ok=True)
                    write_whole(self._folder.path / name, data)

    def _fail_for_outage(self) -> None:
        lasting, cause = self._outage
        self._coordinator.fail(
            (InputError if lasting else JobError)(
                f"checkpoint.mirror: {cause}\nIt may hold this run, so nothing is started without it. Try again, "
                "or go on from the run folder alone with checkpoint.mirror=null."
            )
        )

    def _require_same_run(self, seen: Contents, local: list[Manifest]) -> None:
        place = f"checkpoint.mirror: {self._remote.url}"
        damaged = contents.committed_numbers(seen.files) or contents.RECORD in seen.files
        if seen.run_id is None and not damaged:
            taken = min(seen.files, key=len)
            raise InputError(
                f"{place}: is no run's mirror, and its {taken} would be overwritten. {_ELSEWHERE}."
            )
        if seen.run_id and any(manifest.run_id != seen.run_id for manifest in local):
            raise InputError(
                f"{place}: holds another run than {self._folder.path} does. {_ELSEWHERE}, or resume the mirror's "
                "run in a new --run folder."
            )
        if not seen.run_id or (seen.trained and not (seen.newest or local or seen.status == "finished")):
            raise InputError(
                f"{place}: holds a run, but its checkpoints are missing or damaged. Restore one from a copy, or "
                "start again with another checkpoint.mirror."
            )

    def _common_files(self, seen: Contents, *, with_summary: bool) -> dict[str, bytes]:
        """Read once for the job, since a job that is still ending may be changing them. Manifests come last."""
        names = [name for name in seen.files if contents.is_common(name) and "/" in name]
        names = [
            contents.COMMON_FILES[0],
            *names,
            *contents.COMMON_FILES[1:],
            *[contents.SUMMARY] * with_summary,
        ]
        names += map(contents.manifest_name, contents.committed_numbers(seen.files))
        names = [name for name in names if name in seen.files]

        def read() -> bytes:
            found = enumerate(in_parallel(self._remote.read, names))
            return pack({str(n): np.frombuffer(data, np.uint8) for n, data in found if data is not None})

        own = self._coordinator.run_in_background(read if self._ranks.rank == 0 else bytes, stoppable=False)
        return {names[int(n)]: data.tobytes() for n, data in unpack(self._ranks.broadcast(own)).items()}

    def _require_replaceable(self, files: dict[str, bytes], require_usable: Callable[[], object]) -> None:
        """For a folder with no checkpoint to tell which run it holds."""
        policy = self._folder.path / "policy.npz"
        if not policy.is_file():
            require_usable()
        elif policy.read_bytes() != files.get(policy.name):
            raise InputError(
                f"{self._folder.path}: holds a trained policy, which the run in {self._remote.url} would "
                "overwrite. Choose another --run folder."
            )

    def _set_aside(self) -> str:
        run = self._folder.path
        (aside := run / f"superseded-{self._folder.job_id[:6]}").mkdir()
        for name in ("config.yaml", *contents.COMMON_FOLDERS[:1]):
            with contextlib.suppress(FileNotFoundError):
                (shutil.copytree if (run / name).is_dir() else shutil.copy)(run / name, aside / name)
        for name in (
            contents.SUMMARY,
            *contents.COMMON_FILES[1:],
            *contents.COMMON_FOLDERS[1:],
            "checkpoints",
        ):
            with contextlib.suppress(FileNotFoundError):
                (run / name).rename(aside / name)
        return str(aside)

    def _write(self, files: dict[str, bytes]) -> None:
        """Until its newest manifest is there the folder counts as behind, so a killed job's work is done again."""
        run = self._folder.path
        for name in (contents.SUMMARY, "best_policy.npz"):
            (run / name).unlink(missing_ok=True)
        for name, data in files.items():
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(run / name, data)

    def fetch(self, entries: list[FileEntry]) -> None:
        """The files that this rank lacks, where the mirror has them whole. Each goes to a folder only once."""
        wishes = self._ranks.gather([self._folder.neighbours[0], [entry["file"] for entry in entries]])
        if self.seen is None and any(names for _, names in wishes):
            self._fail_for_outage()
        nearby = {rank: set(wishes[rank][1]) for rank in self._folder.neighbours}

        def is_own(name: str) -> bool:
            ranks = [rank for rank, names in nearby.items() if name in names]
            return ranks[zlib.crc32(name.encode()) % len(ranks)] == self._ranks.rank

        def download(entry: FileEntry) -> None:
            data = self._remote.read(contents.name_of(entry))
            if data is not None and hashlib.sha256(data).hexdigest() == entry["sha256"]:
                write_entry(self._folder.checkpoints, entry["file"], data)

        there = self.seen.files if self.seen else {}
        own = [entry for entry in entries if contents.name_of(entry) in there and is_own(entry["file"])]
        self._coordinator.run_in_background(lambda: in_parallel(download, own))
