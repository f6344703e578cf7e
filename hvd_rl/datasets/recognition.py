"""Tells formats apart: by their contents where they have a signature, else by their names."""

import codecs
import json
import re
import zipfile
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from hvd_rl.datasets.formats.rlds.shards import SHARD_NAME
from hvd_rl.datasets.guards import Unreadable, json_lines

CHECKPOINT_NAME = re.compile(r"(?P<array>[^.].*)_ckpt\.(?P<number>\d+)\.gz")
RLLIB_COLUMNS = {"obs", "new_obs", "actions", "rewards"}
_TEXT_TABLES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson")
_DATA_SUFFIXES = (".json", ".parquet", ".pq", ".h5", ".hdf5", ".hdf", ".npz", ".pkl", ".pickle", ".msgpack")
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_SETTINGS_BYTES = 16 << 20  # a larger JSON file is not taken for settings or metadata
_JAX_BUFFER = (
    "is the replay buffer of a Dopamine JAX agent. It lacks the last step of every episode, with its reward, "
    "and marks the step before as terminal, so it cannot give true transitions. "
    "Log with Dopamine's TensorFlow agents or with envlogger instead."
)


class Kind(Enum):
    """A format of logs."""

    RLDS = auto()
    DOPAMINE = auto()
    MINARI = auto()
    HDF5 = auto()
    NPZ = auto()
    SB3 = auto()
    RLLIB = auto()
    TABLE = auto()
    ZIP = auto()  # discovery looks inside, so no reader meets one


class NotALog(Unreadable):
    """A whole file that cannot be read. A search passes over it, unless it `may_hold_steps`."""

    def __init__(self, reason: str, *, may_hold_steps: bool = False) -> None:
        super().__init__(reason)
        self.may_hold_steps = may_hold_steps


class Home(NamedTuple):
    """The folder of a dataset that a file is part of."""

    kind: Kind
    folder: Path
    readable_alone: bool  # the file is a shard or a checkpoint, so naming it chooses only that


def folder_kind(folder: Path) -> Kind | None:
    """Returns the format whose files make up this folder, if there is one."""
    names = [child.name for child in folder.iterdir()]
    if "features.json" in names and "dataset_info.json" in names:
        return Kind.RLDS
    if any(CHECKPOINT_NAME.fullmatch(name) for name in names):
        return Kind.DOPAMINE
    return Kind.MINARI if _is_minari(folder) else None


def _is_minari(folder: Path) -> bool:
    if (folder / "main_data.hdf5").is_file():
        return True
    metadata = folder / "metadata.json"
    if not metadata.is_file():
        return False
    if any(folder.glob("[0-9]*/part-0.*")):
        return True
    return metadata.stat().st_size <= _SETTINGS_BYTES and b'"minari_version"' in metadata.read_bytes()


def home_of(file: Path) -> Home | None:
    """Returns the dataset that a file is part of, for the formats that are folders."""
    if SHARD_NAME.fullmatch(file.name):
        return Home(Kind.RLDS, file.parent, readable_alone=True)
    if CHECKPOINT_NAME.fullmatch(file.name):
        return Home(Kind.DOPAMINE, file.parent, readable_alone=True)
    if file.name in ("dataset_info.json", "features.json") and folder_kind(file.parent) == Kind.RLDS:
        return Home(Kind.RLDS, file.parent, readable_alone=False)
    if file.name in ("main_data.hdf5", "metadata.json") and _is_minari(file.parent):
        return Home(Kind.MINARI, file.parent, readable_alone=False)
    if re.fullmatch(r"part-\d+\.\w+", file.name) and _is_minari(file.absolute().parent.parent):
        return Home(Kind.MINARI, file.absolute().parent.parent, readable_alone=True)
    return None


def table_suffix(file: Path) -> str:
    """Returns the file's suffix in lower case, looking past a `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def is_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"PAR1" or file.suffix.lower() in (".parquet", ".pq")


def is_workbook(file: Path) -> bool:
    return file.suffix.lower() in (".xlsx", ".xlsm")


def is_packed(file: Path) -> bool:
    """Returns whether the file is named like an archive or a workbook."""
    return is_workbook(file) or file.suffix.lower() == ".zip"


def has_data_suffix(file: Path) -> bool:
    """Returns whether the file is named like a log, so that a search looks inside it."""
    if SHARD_NAME.fullmatch(file.name) or CHECKPOINT_NAME.fullmatch(file.name):
        return True
    return table_suffix(file) in _TEXT_TABLES or file.suffix.lower() in _DATA_SUFFIXES or is_packed(file)


def file_kind(file: Path) -> Kind:
    """Returns the format of a file that stands alone. Raises NotALog if it is something else."""
    if file.exists() and not file.is_file():
        raise NotALog("is a pipe or a device. Save the data to a file, as it is read more than once.")
    with file.open("rb") as stream:
        head = stream.read(4096)
    suffix = file.suffix.lower()
    if not head:
        raise NotALog("is empty.")
    if head.startswith(b"version https://git-lfs"):
        raise NotALog(
            "is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.", may_hold_steps=True
        )
    if head.startswith(b"\x89HDF") or suffix in (".h5", ".hdf5", ".hdf"):
        return Kind.HDF5
    if is_parquet(file):
        return _parquet_kind(file)
    if is_workbook(file):
        return Kind.TABLE
    if suffix in (".xls", ".ods", ".numbers"):
        raise NotALog("is a workbook of a kind that is not read. Save it as .xlsx, or the sheet as CSV.")
    if suffix == ".npz":
        return Kind.NPZ
    if head.startswith(_ZIP_STARTS):
        return _zip_kind(file, head)
    if suffix == ".msgpack":
        if file.name == "checkpoint.msgpack" or b"add_count" in head:
            raise Unreadable(_JAX_BUFFER)
        raise NotALog("is not in a known format.")
    if suffix in (".pkl", ".pickle") or head.startswith(_PICKLE_STARTS):
        if b"Buffer" not in head[:300] and b"optimize_memory_usage" not in head:
            raise NotALog(
                "is not the pickle of a Stable-Baselines3 ReplayBuffer; no other pickle is read.",
                may_hold_steps=b"pandas" in head[:300],
            )
        return Kind.SB3
    if head.startswith(b"\x93NUMPY"):
        raise NotALog("is a single array. Save observations, actions, rewards and terminals in one npz file.")
    if suffix == ".json" or head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return _json_kind(file)
    return Kind.TABLE


def _zip_kind(file: Path, head: bytes) -> Kind:
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        raise NotALog("is a zip archive that is damaged or cut short.", may_hold_steps=True) from None
    if b".npy" in head[:300] and any(name.endswith(".npy") for name in names):
        return Kind.NPZ
    if "_stable_baselines3_version" in names:
        raise NotALog(
            "is a Stable-Baselines3 model, which holds no transitions. Save them with save_replay_buffer().",
        )
    return Kind.ZIP


def _parquet_kind(file: Path) -> Kind:
    import pyarrow.parquet as pq

    with file.open("rb") as stream:
        schema = pq.read_schema(stream)
    names = set(schema.names)
    holds_episodes = names == {"item"} and "binary" in str(schema.field("item").type)
    return Kind.RLLIB if holds_episodes or names >= RLLIB_COLUMNS else Kind.TABLE


def _json_kind(file: Path) -> Kind:
    with file.open("rb") as stream:
        if stream.peek().lstrip().startswith(b"["):  # an array of records
            return Kind.TABLE
        lines = (line for line in json_lines(stream) if line.strip())
        first_line = next(lines, b"")
        is_one_line = next(lines, None) is None
    try:
        record = json.loads(first_line)
    except (ValueError, RecursionError):
        if re.search(rb'"(new_obs|SampleBatch|MultiAgentBatch)"', first_line):
            return Kind.RLLIB  # whose reader says what is wrong with the line
        may_be_a_document = True  # over several lines
    else:
        if _is_rllib_record(record):
            return Kind.RLLIB
        may_be_a_document = is_one_line
    if file.suffix.lower() == ".json" and may_be_a_document and (document := _one_document(file)) is not None:
        keys = {key.lower().removesuffix("s") for key in document}
        raise NotALog(
            "is one JSON document, not a log with a record per step.",
            may_hold_steps=keys >= {"action", "reward"},
        )
    return Kind.TABLE


def _is_rllib_record(record: object) -> bool:
    if not isinstance(record, dict):
        return False
    return record.get("type") in ("SampleBatch", "MultiAgentBatch") or record.keys() >= RLLIB_COLUMNS


def _one_document(file: Path) -> dict[str, object] | None:
    """Returns the file's content if it is one JSON object, like the settings and summaries beside many logs."""
    try:
        content = json.loads(file.read_bytes()) if file.stat().st_size <= _SETTINGS_BYTES else None
    except ValueError:
        return None
    return content if isinstance(content, dict) else None
