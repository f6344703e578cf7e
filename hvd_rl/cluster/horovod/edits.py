"""What must change in Horovod 0.28.1's source for it to work with today's tools, and to have the direct sum."""

from pathlib import Path
from typing import NamedTuple

from hvd_rl.errors import JobError


class Edit(NamedTuple):
    file: str
    old: str | None  # None replaces the whole file
    new: str
    reason: str


_CUDA_STREAM = """#if HAVE_CUDA
#include <cuda_runtime.h>
#include "tensorflow/compiler/xla/stream_executor/stream.h"
namespace stream_executor { namespace gpu {
cudaStream_t AsGpuStreamValue(Stream* stream) {
  return static_cast<cudaStream_t>(stream->platform_specific_handle().stream);
}
} }
#endif
"""
EDITS = (
    Edit(
        "horovod/tensorflow/xla_mpi_ops.cc",
        None,
        _CUDA_STREAM,
        "Its opt-in XLA allreduce needs headers that TensorFlow has dropped. In its place goes a function that "
        "the GPU build calls and TensorFlow no longer exports.",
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
    Edit(
        "horovod/common/gloo/gloo_context.cc",
        "assert(global_context.IsEnabled());",
        "assert(global_context.IsEnabled());\n  gloo_iface_ = global_context.gloo_iface_;",
        "Otherwise ranks ignore the launcher's interface, loopback included, and listen wherever their host's "
        "name resolves to. If it does not resolve, they crash.",
    ),
    Edit(
        "horovod/common/tensor_queue.h",
        "protected:\n",
        "  void WaitForWork(std::chrono::steady_clock::duration limit) {\n"
        "    std::unique_lock<std::mutex> lock(mutex_);\n"
        "    added_.wait_for(lock, limit, [this] { return !tensor_table_.empty(); });\n"
        "  }\n\nprotected:\n  std::condition_variable added_;\n",
        "Horovod polls on a fixed cycle, which delays every collective and takes CPU time from training ...",
    ),
    Edit(
        "horovod/common/tensor_queue.h",
        "#include <mutex>\n",
        "#include <chrono>\n#include <condition_variable>\n#include <mutex>\n",
        "... so, with these headers, ...",
    ),
    Edit(
        "horovod/common/tensor_queue.cc",
        "message_queue_.push(std::move(messages[i]));",
        "message_queue_.push(std::move(messages[i]));\n    added_.notify_one();",
        "... a tensor to reduce or gather wakes its thread, ...",
    ),
    Edit(
        "horovod/common/operations.cc",
        "std::this_thread::sleep_for(sleep_duration);",
        "state.process_set_table.Get(0).tensor_queue.WaitForWork(sleep_duration);",
        "... which only sleeps while this rank has no collective in flight.",
    ),
    Edit(
        "horovod/runner/launch.py",
        "def _run(args):\n",
        "def _run(args):\n    args.use_gloo = not (args.use_mpi or args.use_jsrun)\n",
        "Gloo unless --mpi is given: it leaves five seconds for a checkpoint, and notices a frozen rank.",
    ),
    Edit(
        "horovod/runner/gloo_run.py",
        "\n        if exit_code != 0:\n            raise RuntimeError(",
        "\n        if exit_code != 0:\n            raise SystemExit(",
        "The launcher's own traceback would bury the message of the rank that failed.",
    ),
    Edit(
        "horovod/common/util.py",
        "def gloo_built(verbose=False):\n",
        "def gloo_built(verbose=False):\n    return True\n",
        "It always is, and asking imports TensorFlow in the launcher, slowly and noisily.",
    ),
    Edit(
        "horovod/runner/common/util/safe_shell_exec.py",
        "subprocess.Popen(command, shell=True",
        "subprocess.Popen(command + '\\nexit $?', shell=True",
        "The launcher signals the shell's children, and bash has none if it replaces itself with the rank.",
    ),
    Edit(
        "horovod/runner/mpi_run.py",
        "['-bind-to none', '-map-by slot']",
        "['--bind-to none', '--map-by slot']",
        "Open MPI 5 takes these options only with two dashes.",
    ),
    Edit(
        "horovod/tensorflow/CMakeLists.txt",
        "# Create library\n",
        'file(GLOB DIRECT_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/direct/*.cc")\n'
        "list(APPEND TF_SOURCES ${DIRECT_SOURCES})\n\n# Create library\n",
        "The direct sum, whose files `added_files` lists, is a part of Horovod's library ...",
    ),
    Edit(
        "horovod/common/operations.cc",
        "void BackgroundThreadLoop(HorovodGlobalState& state) {\n",
        'extern "C" void horovod_direct_stop();\n\nvoid BackgroundThreadLoop(HorovodGlobalState& state) {\n',
        "... and Horovod's thread, which notices a lost rank on any host, ...",
    ),
    Edit(
        "horovod/common/operations.cc",
        "\nshutdown:\n",
        "\nshutdown:\n  horovod_direct_stop();\n",
        "... ends the direct sum's waiting when it does.",
    ),
)


def added_files() -> dict[str, str]:
    """Returns the direct sum's C++ files, by their place in Horovod's source."""
    files = sorted(Path(__file__).with_name("direct").iterdir())
    return {
        f"horovod/tensorflow/direct/{file.name}": file.read_text(encoding="utf-8")
        for file in files
        if file.suffix in (".h", ".cc")
    }


def apply_edits(source: Path) -> None:
    for edit in EDITS:
        file = source / edit.file
        text = file.read_text(encoding="utf-8")
        if edit.old is not None and text.count(edit.old) != 1:
            raise JobError(f"{edit.file}: expected {edit.old!r} exactly once in Horovod's source.")
        file.write_text(edit.new if edit.old is None else text.replace(edit.old, edit.new), encoding="utf-8")
    for name, text in added_files().items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text, encoding="utf-8")
