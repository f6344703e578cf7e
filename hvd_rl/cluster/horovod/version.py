"""Tells which build of Horovod is installed, and whether it fits the installed TensorFlow. It imports neither.

Our builds have versions such as `0.28.1+tf2.22.0.e0123abcd.mpi.t4567cdef`: Horovod's release, the TensorFlow that it
links to, a hash of our edits to its source, and then any optional parts with a hash of their toolchains.
"""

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
    """Returns the label after `+` that a build would get now, without its optional parts."""
    edits = [(edit.file, edit.old, edit.new) for edit in EDITS]
    digest = hashlib.sha256(repr((edits, added_files())).encode()).hexdigest()[:8]
    return f"tf{_tensorflow_release()}.e{digest}"


def _tensorflow_release() -> str:
    return tensorflow_version().partition("+")[0]


def is_up_to_date() -> bool:
    """Returns whether the installed build, of whichever flavour, has this TensorFlow and today's edits."""
    return local_version() in (installed_version() or "")


def wakes_on_work() -> bool:
    """Returns whether a collective wakes Horovod's thread, as in our build. Any other polls for work once a cycle."""
    return is_up_to_date()


def transports(version: str) -> str:
    """Returns in words what a build of ours can communicate with, such as "Gloo and MPI"."""
    names = ["Gloo"] + [part.upper() for part in ("mpi", "nccl") if part in version.split(".")]
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def installed_version() -> str | None:
    try:
        return metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return None


def horovod_problem() -> str | None:
    """Returns why the installed Horovod cannot be used, with the cure, or None if nothing is known to be wrong."""
    version = installed_version()
    if version is None:
        return "Horovod is not installed. Run: hvd-rl install-horovod"
    built_for = re.search(r"\+tf(?P<release>.+)\.e[0-9a-f]{8}", version)
    if built_for and built_for["release"] != _tensorflow_release():
        return (
            f"Horovod was built against TensorFlow {built_for['release']}, and {tensorflow_version()} is installed. "
            "Rebuild it: hvd-rl install-horovod"
        )
    return None
