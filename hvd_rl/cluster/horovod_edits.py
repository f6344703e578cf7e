"""What must change in Horovod 0.28.1's source for it to work with today's tools."""

from pathlib import Path
from typing import NamedTuple

from hvd_rl.specs.errors import JobError


class Edit(NamedTuple):
    file: str
    old: str | None  # None replaces the whole file
    new: str
    reason: str


EDITS = (
    Edit(
        "horovod/tensorflow/xla_mpi_ops.cc",
        None,
        "",
        "It includes headers that TensorFlow has dropped, and holds only the opt-in XLA allreduce.",
    ),
    Edit(
        "horovod/common/gloo/gloo_controller.cc",
        "global_ranks_.reserve(size_);",
        "global_ranks_.resize(size_);",
        "With an empty rank list, stall warnings never fire under Gloo.",
    ),
    Edit(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "const size_type count_;",
        "size_type count_;",
        "g++ 14 refuses the assignment to this const member.",
    ),
    Edit(
        "horovod/runner/util/network.py",
        "addr = ('', port)",
        "addr = (globals().get('LISTEN_ADDRESS', ''), port)",
        "The rendezvous store has no authentication, so its address must be selectable ...",
    ),
    Edit(
        "horovod/runner/gloo_run.py",
        "    global_rendezv_port = rendezvous.start()\n",
        "    network.LISTEN_ADDRESS = server_ip if server_ip.startswith('127.') else ''\n"
        "    global_rendezv_port = rendezvous.start()\n",
        "... and a job on one host keeps it on loopback.",
    ),
)


def apply_edits(source: Path) -> None:
    for edit in EDITS:
        file = source / edit.file
        text = file.read_text(encoding="utf-8")
        if edit.old is not None and text.count(edit.old) != 1:
            raise JobError(f"{edit.file}: expected {edit.old!r} exactly once in Horovod's source.")
        file.write_text(edit.new if edit.old is None else text.replace(edit.old, edit.new), encoding="utf-8")
