"""Which Horovod build is installed, and whether it fits the installed TensorFlow. Imports neither."""

import hashlib
import re
from importlib import metadata

from hvd_rl.cluster.horovod.edits import EDITS, added_files
from hvd_rl.errors import InputError

HOROVOD_VERSION = "0.28.1"


def tensorflow_version() -> str:
    for name in ("tensorflow", "tensorflow-cpu", "tensorflow-tpu"):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    raise InputError("TensorFlow is not installed. Install hvd_rl with its dependencies: pip install .")


def local_version() -> str:
    """The label after `+` in our build's version: the TensorFlow it links to, and the source edits."""
    changes = [edit[:3] for edit in EDITS], added_files()
    edits = hashlib.sha256(repr(changes).encode()).hexdigest()[:8]
    return f"tf{tensorflow_version().partition('+')[0]}.e{edits}"


def is_up_to_date() -> bool:
    """Whether the installed build, of whichever flavour, has this TensorFlow and today's edits."""
    return local_version() in (installed_version() or "")


def wakes_on_work() -> bool:
    """Whether the cycle time only paces an idle rank. Any other build polls for work once a cycle."""
    return is_up_to_date()


def transports(version: str) -> str:
    """What a build of ours can communicate with, in words."""
    *others, last = ["Gloo", *(part.upper() for part in ("mpi", "nccl") if part in version.split("."))]
    return f"{', '.join(others)} and {last}" if others else last


def installed_version() -> str | None:
    try:
        return metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return None


def horovod_problem() -> str | None:
    """Why the installed Horovod cannot be used, with the cure; None if nothing is known to be wrong."""
    version = installed_version()
    if version is None:
        return "Horovod is not installed. Run: hvd-rl install-horovod"
    built_for = re.search(r"\+tf(.+)\.e[0-9a-f]{8}", version)
    if built_for and built_for[1] != tensorflow_version().partition("+")[0]:
        return (
            f"Horovod was built against TensorFlow {built_for[1]}, and {tensorflow_version()} is installed. "
            "Rebuild it: hvd-rl install-horovod"
        )
    return None
