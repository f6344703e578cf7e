"""Brings each host's run folder up to the mirror.

`restore` fetches the small files and the manifests at once. The learner and the replay follow through `fetch`, when
`Recovery` is choosing a checkpoint and knows which rank needs which file.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from hvd_rl.atomic import write_whole
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.console import Console
from hvd_rl.errors import InputError, JobError, ReportedError
from hvd_rl.runs import config_file
from hvd_rl.runs.array_files import FileEntry, pack, sha256_of, unpack
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.checkpoints.manifests import Manifest, same_checkpoint
from hvd_rl.runs.code import CODE_FOLDER
from hvd_rl.runs.folder import RunFolder
from hvd_rl.runs.remote_sync import layout
from hvd_rl.runs.remote_sync.contents import Contents, read_contents, require_no_running_job
from hvd_rl.storage.remote_folder import RemoteFolder, in_parallel

_USE_ANOTHER_MIRROR = "Give this run a checkpoint.mirror of its own"


class _Survey(BaseModel):
    """What rank 0 finds in the mirror when the job begins, or why it cannot read it."""

    contents: Contents | None = None
    stored_config: dict[str, Any] | None = None
    error: str | None = None
    is_input_error: bool = False  # another try would not mend it


class _FolderReport(BaseModel):
    """What a rank reports of its run folder. Only an owner looks into it."""

    is_owner: bool
    newest: Manifest | None


class Restorer:
    """Reads from the mirror, and never writes to it. All ranks make it, and make every call, together."""

    def __init__(
        self, remote: RemoteFolder, folder: RunFolder, coordinator: Coordinator, console: Console
    ) -> None:
        """Looks at what the mirror holds. The run folder is not touched yet."""
        self._remote = remote
        self._folder = folder
        self._coordinator = coordinator
        self._ranks = coordinator.ranks
        self._console = console

        survey = coordinator.run_in_background(self._survey_on_rank_0)
        self._survey = _Survey(**self._ranks.gather(survey.model_dump())[0])
        self.at_start = self._survey.contents  # None if the mirror cannot be read
        self.stored_config = self._survey.stored_config  # as `config_file.to_data` returns it

    def _survey_on_rank_0(self) -> _Survey:
        if self._ranks.rank != 0:
            return _Survey()
        try:
            mirror = read_contents(self._remote)
            return _Survey(contents=mirror, stored_config=self._read_config() if mirror.is_trained else None)
        except ReportedError as error:
            return _Survey(error=str(error), is_input_error=isinstance(error, InputError))

    def _read_config(self) -> dict[str, Any] | None:
        """Returns the mirror's config, or None if it is missing or damaged."""
        data = self._remote.read(layout.CONFIG) or b""
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
            Path(folder, layout.CONFIG).write_bytes(data)
            return config_file.to_data(config_file.read_config(Path(folder)))
        return None

    @property
    def oldest_number(self) -> int:
        """The number of the mirror's oldest checkpoint, or 0.

        A host may have still older ones, but falling back on one would undo what the mirror holds.
        """
        if self.at_start and self.at_start.newest:
            return min(layout.committed_numbers(self.at_start.files))
        return 0

    # The small files

    def restore(
        self,
        require_same_experiment: Callable[[dict[str, Any]], None],
        require_usable_folder: Callable[[], object],
    ) -> None:
        """Gives every folder that is behind the mirror its common files and manifests.

        It first refuses a mirror of another run. `require_same_experiment` refuses the mirror's settings if they are
        not the command's, and `require_usable_folder` refuses a folder that holds something other than a run.
        """
        newest_here = self._coordinator.run_here(
            lambda: manifests.newest(self._folder.checkpoints) if self._folder.is_owner else None
        )
        newest_by_folder = self._gather_from_folders(newest_here)
        mirror = self.at_start
        if mirror is None:
            self._go_on_without_mirror(newest_by_folder)
            return
        if mirror.is_vacant:
            return

        def compare_settings() -> None:
            if mirror.settings is not None:
                require_same_experiment(mirror.settings)

        local_checkpoints = [newest for newest in newest_by_folder if newest]
        self._coordinator.run_here(lambda: self._require_same_run(mirror, local_checkpoints))
        if mirror.newest is None and mirror.status != "finished":  # it has nothing to resume from yet
            if not local_checkpoints:
                self._coordinator.run_here(compare_settings)
            return

        self._coordinator.run_in_background(
            lambda: self._fetch_metrics_if_short(mirror, newest_here), stoppable=False
        )
        up_to_date = [newest for newest in local_checkpoints if mirror.is_reached_by(newest)]
        if len(up_to_date) == len(newest_by_folder):
            return
        if not up_to_date:
            self._coordinator.run_here(compare_settings)
        # The mirror's summary does not hold for a run that has gone further in some folder.
        any_is_ahead = any(not same_checkpoint(newest, mirror.newest) for newest in up_to_date)
        files = self._download_small_files(mirror, with_summary=not any_is_ahead)
        self._update_folders(mirror, files, newest_here, require_usable_folder)
        self._console.say(f"fetching the run from {self._remote.url}")

    def _gather_from_folders(self, newest_here: Manifest | None) -> list[Manifest | None]:
        """Returns the newest checkpoint of each of the job's folders, or None for one that has none."""
        report_here = _FolderReport(is_owner=self._folder.is_owner, newest=newest_here)
        reports = [_FolderReport(**fields) for fields in self._ranks.gather(report_here.model_dump())]
        return [report.newest for report in reports if report.is_owner]

    def _go_on_without_mirror(self, newest_by_folder: list[Manifest | None]) -> None:
        """Lets the job go on in an outage only if all its folders have the same checkpoint."""
        first = newest_by_folder[0]
        if first is None or not all(same_checkpoint(newest, first) for newest in newest_by_folder):
            self._fail_for_outage()
        self._console.warn(f"The mirror is delayed. {self._survey.error} The run goes on from its folder.")

    def _fail_for_outage(self) -> None:
        message = (
            f"checkpoint.mirror: {self._survey.error}\nIt may hold this run, so nothing is started without it. "
            "Try again, or go on from the run folder alone with checkpoint.mirror=null."
        )
        self._coordinator.fail(InputError(message) if self._survey.is_input_error else JobError(message))

    def _require_same_run(self, mirror: Contents, local_checkpoints: list[Manifest]) -> None:
        """Raises InputError if the mirror holds the user's own files, another run, or a run that is damaged."""
        place = f"checkpoint.mirror: {self._remote.url}"
        was_a_mirror = layout.RECORD in mirror.files or bool(layout.committed_numbers(mirror.files))
        if mirror.run_id is None and not was_a_mirror:
            in_the_way = min(mirror.files, key=len)
            raise InputError(
                f"{place}: is no run's mirror, and its {in_the_way} would be overwritten. {_USE_ANOTHER_MIRROR}."
            )
        if mirror.run_id and any(manifest.run_id != mirror.run_id for manifest in local_checkpoints):
            raise InputError(
                f"{place}: holds another run than {self._folder.path} does. {_USE_ANOTHER_MIRROR}, or resume the "
                "mirror's run in a new --run folder."
            )
        has_checkpoint_or_result = mirror.newest or local_checkpoints or mirror.status == "finished"
        if not mirror.run_id or (mirror.is_trained and not has_checkpoint_or_result):
            require_no_running_job(self._remote, mirror)
            raise InputError(
                f"{place}: holds a run, but its checkpoints are missing or damaged. Restore one from a copy, or "
                "start again with another checkpoint.mirror."
            )

    def _fetch_metrics_if_short(self, mirror: Contents, newest_here: Manifest | None) -> None:
        """Gives rank 0's folder the mirror's metrics, if its checkpoints are up to date and its metrics are not.

        Only rank 0's host writes metrics, and another host may have had that place until now.
        """
        if self._ranks.rank != 0 or newest_here is None or not mirror.is_reached_by(newest_here):
            return
        run = self._folder.path
        file = run / layout.METRICS
        metrics = file.read_bytes() if file.exists() else b""
        lacks_lines = metrics.count(b"\n") < newest_here.metrics_lines
        mirror_has_more = len(metrics) < (mirror.files.get(layout.METRICS) or 0)
        if not (mirror_has_more and (lacks_lines or same_checkpoint(newest_here, mirror.newest))):
            return
        companions = (f"{layout.TENSORBOARD_FOLDER}/", layout.TRACKING)
        names = [name for name in mirror.files if name.startswith(companions)]
        for name in [*names, layout.METRICS]:  # the metrics go last, so a killed job's work is done again
            data = self._remote.read(name)
            if data is not None:
                self._write_copy(name, data)

    def _download_small_files(self, mirror: Contents, *, with_summary: bool) -> dict[str, bytes]:
        """Returns the common files and the manifests on every rank, in the order in which to write them.

        Only rank 0 reads them. A job that is still ending may be changing them, and all folders must get the same.
        """
        wanted = [layout.CONFIG]
        wanted += [name for name in mirror.files if layout.is_common(name) and layout.folder_of(name)]
        wanted += layout.TRAINING_FILES
        if with_summary:
            wanted.append(layout.SUMMARY)
        wanted += [layout.manifest_name(number) for number in layout.committed_numbers(mirror.files)]
        names = [name for name in wanted if name in mirror.files]

        def download_on_rank_0() -> bytes:
            if self._ranks.rank != 0:
                return b""
            downloads = in_parallel(self._remote.read, names)
            if None in downloads:
                require_no_running_job(self._remote, mirror)
            arrays_by_index = {
                str(index): np.frombuffer(data, np.uint8)
                for index, data in enumerate(downloads)
                if data is not None
            }
            return pack(arrays_by_index)

        packed = self._coordinator.run_in_background(download_on_rank_0, stoppable=False)
        arrays_by_index = unpack(self._ranks.broadcast(packed))
        return {names[int(index)]: array.tobytes() for index, array in arrays_by_index.items()}

    def _update_folders(
        self,
        mirror: Contents,
        files: dict[str, bytes],
        newest_here: Manifest | None,
        require_usable_folder: Callable[[], object],
    ) -> None:
        """Writes the files in every folder that is behind. No folder is changed until all have been checked."""
        is_behind = self._folder.is_owner and not mirror.is_reached_by(newest_here)

        def check() -> None:
            if is_behind and newest_here is None:
                self._require_replaceable(files, require_usable_folder)

        def set_aside_if_forked() -> str | None:
            if is_behind and newest_here and mirror.newest and not mirror.newest.follows(newest_here):
                return str(self._set_aside())
            return None

        def write() -> None:
            if is_behind:
                self._write_files(files)

        self._coordinator.run_here(check)
        aside_here = self._coordinator.run_here(set_aside_if_forked)
        for aside in self._ranks.gather(aside_here):
            if aside:
                self._console.warn(
                    "The run went on in the mirror without this folder's last checkpoints. "
                    f"They are now in {aside}."
                )
        self._coordinator.run_here(write)

    def _require_replaceable(
        self, files: dict[str, bytes], require_usable_folder: Callable[[], object]
    ) -> None:
        """Raises InputError if the files would overwrite something of value in a folder that has no checkpoint."""
        policy = self._folder.path / layout.POLICY
        if not policy.is_file():
            require_usable_folder()
        elif policy.read_bytes() != files.get(layout.POLICY):
            raise InputError(
                f"{self._folder.path}: holds a trained policy, which the run in {self._remote.url} would "
                "overwrite. Choose another --run folder."
            )

    def _set_aside(self) -> Path:
        """Moves this folder's work into a new subfolder, and returns that. The config and the code are copied."""
        run = self._folder.path
        aside = run / f"superseded-{self._folder.job_id[:6]}"
        aside.mkdir()
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(run / layout.CONFIG, aside / layout.CONFIG)
        with contextlib.suppress(FileNotFoundError):
            shutil.copytree(run / CODE_FOLDER, aside / CODE_FOLDER)
        moved = (layout.SUMMARY, *layout.TRAINING_FILES, layout.TENSORBOARD_FOLDER, layout.CHECKPOINTS_FOLDER)
        for name in moved:
            with contextlib.suppress(FileNotFoundError):
                (run / name).rename(aside / name)
        return aside

    def _write_files(self, files: dict[str, bytes]) -> None:
        """Writes the mirror's files over the folder's.

        The manifests come last. Until the newest is there the folder counts as behind, so if the job is killed
        meanwhile, the next one does this again.
        """
        run = self._folder.path
        for name in (layout.SUMMARY, layout.BEST_POLICY):  # the mirror may have none to replace them
            (run / name).unlink(missing_ok=True)
        for name, data in files.items():
            self._write_copy(name, data)

    def _write_copy(self, name: str, data: bytes) -> None:
        """Writes a file of the mirror into the run folder, where it is no more readable than there."""
        run = self._folder.path
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        is_private = self._remote.is_private(name)
        if is_private and name.startswith(f"{CODE_FOLDER}/"):
            # The folder is closed instead, because a private file of code would never be mirrored again.
            (run / CODE_FOLDER).chmod(0o700)
            is_private = False
        write_whole(run / name, data, private=is_private)

    # A checkpoint's files

    def fetch(self, entries: list[FileEntry]) -> None:
        """Downloads the files that this rank lacks, where the mirror has them whole.

        Ranks that share a folder divide the files among them, so each file goes to a folder only once.
        """
        lacking_by_rank = self._ranks.gather([entry["file"] for entry in entries])
        if self.at_start is None and any(lacking_by_rank):
            self._fail_for_outage()
        lacking_by_neighbour = {rank: set(lacking_by_rank[rank]) for rank in self._folder.neighbours}
        mirrored = self.at_start.files if self.at_start else {}

        def downloader_of(file: str) -> int:
            lacking_ranks = [rank for rank, files in lacking_by_neighbour.items() if file in files]
            return layout.rank_for(file, lacking_ranks)

        share = [
            entry
            for entry in entries
            if layout.name_of(entry) in mirrored and downloader_of(entry["file"]) == self._ranks.rank
        ]
        self._coordinator.run_in_background(lambda: in_parallel(self._download, share))

    def _download(self, entry: FileEntry) -> None:
        data = self._remote.read(layout.name_of(entry))
        if data is None and self.at_start:
            require_no_running_job(self._remote, self.at_start)
        if data is not None and sha256_of(data) == entry["sha256"]:
            self._write_copy(layout.name_of(entry), data)
