"""Unpacks a zip archive into the cache, where every format's reader can seek in its files."""

import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from hvd_rl.atomic import drafted, remove_abandoned_drafts
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.datasets.fingerprint import whole_digest
from hvd_rl.datasets.guards import Unreadable, listing

_MOST_INFLATION = 300  # logs shrink by 3 to 50 times, and a run of zeros by 1,000
_SMALL_BYTES = 64 << 20
_MOST_MEMBERS = 200_000
_BLOCK_BYTES = 4 << 20
_ENCRYPTED_FLAG = 1
_ADVICE = "If you trust it, unpack it yourself and name the folder."


def unpacked(file: Path) -> Path:
    """Returns a folder with the archive's name and files. It is unpacked again only if it has changed."""
    with zipfile.ZipFile(file) as archive:
        members = _checked_members(archive, file.stat().st_size)
        home = cache_folder() / "archives" / whole_digest(file).hex()
        folder = home / file.name
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(home / ".lock"):  # all the ranks of a host get here at once
                if not _is_intact(folder, members):
                    _unpack(archive, members, folder)
        except OSError as error:
            raise Unreadable(
                f"cannot be unpacked in {home.parent}: {error.strerror or error}. "
                "XDG_CACHE_HOME chooses another place."
            ) from None
    return folder


def _checked_members(archive: zipfile.ZipFile, stored_bytes: int) -> dict[Path, zipfile.ZipInfo]:
    """Returns the archive's files by their relative paths. Refuses one that is not safe to unpack."""
    members = {}
    for member in archive.infolist():
        path = PureWindowsPath(member.filename)  # takes either slash
        name = listing([member.filename])
        is_link = stat.S_ISLNK(member.external_attr >> 16)  # the upper half is the Unix mode
        if path.anchor or ".." in path.parts or is_link:
            raise Unreadable(f"holds {name}, which is a link or lies outside the archive. {_ADVICE}")
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise Unreadable(f"needs a password. {_ADVICE}")
        # Other methods are inflated without a limit, whatever size they claim.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Unreadable(f"{name} is not compressed with Deflate. {_ADVICE}")
        is_folder = member.filename.endswith(("/", "\\"))
        if not is_folder:
            if Path(*path.parts) in members:
                raise Unreadable(f"holds {name} twice. {_ADVICE}")
            members[Path(*path.parts)] = member
    size = sum(member.file_size for member in members.values())
    if size > max(_SMALL_BYTES, _MOST_INFLATION * stored_bytes) or len(members) > _MOST_MEMBERS:
        raise Unreadable(
            f"would grow from {stored_bytes:,} to {size:,} bytes in {len(members):,} files, which is unlike a "
            f"log. {_ADVICE}"
        )
    return members


def _is_intact(folder: Path, members: dict[Path, zipfile.ZipInfo]) -> bool:
    present = {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}
    return (
        folder.is_dir()
        and present == members.keys()
        and all(crc_of(folder / path) == member.CRC for path, member in members.items())
    )


def crc_of(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def _unpack(archive: zipfile.ZipFile, members: dict[Path, zipfile.ZipInfo], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    remove_abandoned_drafts(folder.parent)
    size = sum(member.file_size for member in members.values())
    free = shutil.disk_usage(folder.parent).free
    if size + _SMALL_BYTES > free:
        raise OSError(f"it needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
    with drafted(folder) as draft:
        draft.mkdir(mode=0o700)
        for path, member in members.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).touch(mode=0o600)
            with archive.open(member) as source, (draft / path).open("wb") as target:
                shutil.copyfileobj(source, target, _BLOCK_BYTES)
