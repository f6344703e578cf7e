"""What must change in Horovod 0.28.1's source to work with today's tools, to launch safely and to sum directly."""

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
_REPAIRS = (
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
        "horovod/common/gloo/gloo_context.cc",
        "assert(global_context.IsEnabled());",
        "assert(global_context.IsEnabled());\n  gloo_iface_ = global_context.gloo_iface_;",
        "Otherwise ranks ignore the launcher's interface, loopback included, and listen wherever their host's "
        "name resolves to. If it does not resolve, they crash.",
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
        "horovod/runner/driver/driver_service.py",
        "                os._exit(exit_code)\n",
        "                sys.stdout.flush()\n                os._exit(exit_code)\n",
        "In a pipe or a file, the reason why the hosts have no common interface would be lost.",
    ),
    Edit(
        "horovod/common/util.py",
        "def gloo_built(verbose=False):\n",
        "def gloo_built(verbose=False):\n    return True\n",
        "It always is, and asking imports TensorFlow in the launcher, slowly and noisily.",
    ),
    Edit(
        "horovod/runner/mpi_run.py",
        "['-bind-to none', '-map-by slot']",
        "['--bind-to none', '--map-by slot']",
        "Open MPI 5 takes these options only with two dashes.",
    ),
)
_SHELL_EXEC = "horovod/runner/common/util/safe_shell_exec.py"
_EXIT_STATUS = (
    Edit(
        _SHELL_EXEC,
        "subprocess.Popen(command, shell=True",
        "subprocess.Popen(command + '\\nexit $?', shell=True",
        "The launcher signals the shell's children, and bash has none if it replaces itself with the rank.",
    ),
    Edit(
        _SHELL_EXEC,
        "    # Terminate children gracefully.\n    for child in p.children():\n",
        "    # Terminate children gracefully.\n    children = p.children()\n    for child in children:\n",
        "A shell whose rank has ended in time ...",
    ),
    Edit(
        _SHELL_EXEC,
        "psutil.wait_procs(p.children(), timeout=GRACEFUL_TERMINATION_TIME_S)\n",
        "psutil.wait_procs(children, timeout=GRACEFUL_TERMINATION_TIME_S)\n"
        "    if children and not alive:\n        return\n",
        "... is left to exit with the rank's status.",
    ),
    Edit(
        _SHELL_EXEC,
        """        p.wait(timeout=GRACEFUL_TERMINATION_TIME_S)
    except psutil.TimeoutExpired:
        try:
            p.kill()
        except psutil.NoSuchProcess:
            pass
""",
        """        p.kill()
    except psutil.NoSuchProcess:
        pass
""",
        "Any other is killed. Waiting for it here would take its status from the main thread, which then reports 0.",
    ),
)
_PRIVATE_ENVIRONMENT = (
    Edit(
        _SHELL_EXEC,
        "events=None,\n            prefix_output_with_timestamp=False):",
        "events=None,\n            prefix_output_with_timestamp=False, script=None):",
        "Every user of a host can read its command lines, so `execute` takes a script for standard input.",
    ),
    Edit(
        _SHELL_EXEC,
        "args=(command, env, exit_event,",
        "args=(command, script, env, exit_event,",
        "It hands the script to the process that starts the command, ...",
    ),
    Edit(
        _SHELL_EXEC,
        "_exec_middleman(command, env,",
        "_exec_middleman(command, script, env,",
        "... which takes it, ...",
    ),
    Edit(
        _SHELL_EXEC,
        "stdout=stdout_w, stderr=stderr_w)",
        "stdin=script and subprocess.PIPE, stdout=stdout_w, stderr=stderr_w)",
        "... opens a pipe ...",
    ),
    Edit(
        _SHELL_EXEC,
        "    exit_code = executor_shell.wait()\n",
        "    executor_shell.communicate(script and os.fsencode(script))\n    exit_code = executor_shell.returncode\n",
        "... and writes it there.",
    ),
    Edit(
        "horovod/runner/gloo_run.py",
        "\nfrom horovod.runner.common.util import env",
        "\nfrom horovod.launching import shell\nfrom horovod.runner.common.util import env",
        "With `launching/shell.py`, ...",
    ),
    Edit(
        "horovod/runner/gloo_run.py",
        """        return '{shell} {horovod_env} {env} {run_command}' .format(
            shell='env',
            horovod_env=horovod_rendez_env,
            env=' '.join(['%s=%s' % (key, quote(value)) for key, value in env.items()
                          if env_util.is_exportable(key)]),
            run_command=run_command)
""",
        """        exported = {key: value for key, value in env.items() if env_util.is_exportable(key)}
        return shell.script(f'{horovod_rendez_env} {run_command}', exported)
""",
        "... a rank's environment and command become such a script, ...",
    ),
    Edit(
        "horovod/runner/gloo_run.py",
        """        if host_address not in local_addresses:
            local_command = quote('cd {pwd} > /dev/null 2>&1 ; {command}'
                                  .format(pwd=os.getcwd(), command=command))
""",
        """        script = command
        command = shell.RUN_SCRIPT
        if host_address not in local_addresses:
            local_command = quote(command)
""",
        "... which a shell reads, on this host or behind ssh, ...",
    ),
    Edit(
        "horovod/runner/gloo_run.py",
        "events=all_events,",
        "events=all_events, script=script,",
        "... from its standard input.",
    ),
    Edit(
        "horovod/runner/driver/driver_service.py",
        "\nfrom horovod.runner.common.service import",
        "\nfrom shlex import quote\n\nfrom horovod.launching import job_key, shell\n"
        "from horovod.runner.common.service import",
        "The processes that look for the hosts' common interface get the job's key ...",
    ),
    Edit(
        "horovod/runner/driver/driver_service.py",
        """settings=codec.dumps_base64(settings))
        if host_name not in local_host_names:
            command = get_remote_command(command,
""",
        """settings=codec.dumps_base64(job_key.left_out_of(settings)))
        script = shell.script(command, {job_key.VARIABLE: settings.key.decode()})
        command = shell.RUN_SCRIPT
        if host_name not in local_host_names:
            command = get_remote_command(quote(command),
""",
        "... in a script too, and not among their arguments.",
    ),
    Edit(
        "horovod/runner/driver/driver_service.py",
        "args_list.append([command])",
        "args_list.append([command, script])",
        "That script ...",
    ),
    Edit(
        "horovod/runner/driver/driver_service.py",
        """_exec_command(command):
        host_output = io.StringIO()
        try:
            exit_code = safe_shell_exec.execute(command,
""",
        """_exec_command(command, script):
        host_output = io.StringIO()
        try:
            exit_code = safe_shell_exec.execute(command, script=script,
""",
        "... is passed on, ...",
    ),
    Edit(
        "horovod/runner/task_fn.py",
        "    settings = codec.loads_base64(sys.argv[4])\n",
        "    settings = codec.loads_base64(sys.argv[4])\n"
        "    from horovod.launching import job_key\n    settings.key = job_key.current()\n",
        "... and they take the key from their environment.",
    ),
)
_AUTHENTICATION = (
    Edit(
        "horovod/runner/util/network.py",
        "addr = ('', port)",
        "addr = (globals().get('LISTEN_ADDRESS', ''), port)",
        "The rendezvous store would listen on every address ...",
    ),
    Edit(
        "horovod/runner/gloo_run.py",
        "    global_rendezv_port = rendezvous.start()\n",
        "    network.LISTEN_ADDRESS = server_ip\n    global_rendezv_port = rendezvous.start()\n",
        "... and now takes that of the job's interface, which on one host is loopback.",
    ),
    Edit(
        "horovod/runner/common/util/secret.py",
        "    return os.urandom(SECRET_LENGTH)\n",
        "    from horovod.launching import job_key\n    return job_key.create()\n",
        "The job's key goes into the environment that the ranks get, ...",
    ),
    Edit(
        "horovod/runner/http/http_server.py",
        "class KVStoreHandler(SimpleHTTPRequestHandler):",
        "from horovod.launching.job_key import SignedRequestHandler\n\n\nclass KVStoreHandler(SignedRequestHandler):",
        "... and the store refuses what is not signed with it.",
    ),
    Edit(
        "horovod/runner/http/http_client.py",
        "from urllib.request import urlopen\n",
        "from urllib.request import urlopen as send\n\nfrom horovod.launching.job_key import signed\n\n\n"
        "def urlopen(request):\n    return send(signed(request))\n\n",
        "So Horovod's Python client signs its requests, ...",
    ),
    Edit(
        "third_party/HTTPRequest/include/HTTPRequest.hpp",
        "#include <vector>\n",
        '#include <vector>\n#include "../../../horovod/launching/signature.h"\n',
        "... and with this header ...",
    ),
    Edit(
        "third_party/HTTPRequest/include/HTTPRequest.hpp",
        'requestData += "Host: "',
        'requestData += horovod::launching::SignatureHeader(method, path, body);\n            requestData += "Host: "',
        "... the ranks' C++ client does.",
    ),
    Edit(
        "horovod/runner/util/remote.py",
        "SSH_COMMAND_PREFIX = 'ssh -o PasswordAuthentication=no -o StrictHostKeyChecking=no'",
        "from horovod.launching.shell import host_key_option\n\n"
        "SSH_COMMAND_PREFIX = 'ssh -o PasswordAuthentication=no'",
        "ssh would send the environment to a host whose key has changed ...",
    ),
    Edit(
        "horovod/runner/util/remote.py",
        "{SSH_COMMAND_PREFIX} {host}",
        "{SSH_COMMAND_PREFIX} {host_key_option(host)} {host}",
        "... and now refuses that host.",
    ),
    Edit(
        "horovod/runner/launch.py",
        "raise RuntimeError('could not connect to some hosts via ssh')",
        "raise SystemExit('error: ssh failed for the hosts above, so nothing was started.')",
        "A traceback would bury ssh's own explanation.",
    ),
)
_OPERATIONS = "horovod/common/operations.cc"
_DIRECT_SUM = (
    Edit(
        "horovod/tensorflow/CMakeLists.txt",
        "# Create library\n",
        'file(GLOB DIRECT_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/direct/*.cc")\n'
        "list(APPEND TF_SOURCES ${DIRECT_SOURCES})\n\n# Create library\n",
        "The direct sum, whose files `added_files` lists, is a part of Horovod's library ...",
    ),
    Edit(
        _OPERATIONS,
        "void BackgroundThreadLoop(HorovodGlobalState& state) {\n",
        'extern "C" void horovod_direct_stop();\n\nvoid BackgroundThreadLoop(HorovodGlobalState& state) {\n',
        "... and Horovod's thread, which notices a lost rank on any host, ...",
    ),
    Edit(
        _OPERATIONS,
        "\nshutdown:\n",
        "\nshutdown:\n  horovod_direct_stop();\n",
        "... ends the direct sum's waiting when it does.",
    ),
)
_QUEUE = "horovod/common/tensor_queue.cc"
_BACKGROUND_THREAD = (
    Edit(
        _OPERATIONS,
        '#include "common.h"\n',
        '#include "../background/turns.h"\n#include "common.h"\n',
        "Horovod polls on a fixed cycle, which delays every collective and takes CPU time from training ...",
    ),
    Edit(
        _OPERATIONS,
        "std::this_thread::sleep_for(sleep_duration);",
        "background::Sleep(state, sleep_duration);",
        "... so its thread now sleeps only ...",
    ),
    Edit(
        "horovod/common/tensor_queue.h",
        "protected:\n",
        "  bool HasWork() {\n    std::lock_guard<std::mutex> lock(mutex_);\n    return !tensor_table_.empty();\n  }\n"
        "\nprotected:\n",
        "... while this rank has no collective in flight, ...",
    ),
    Edit(
        _QUEUE,
        '#include "tensor_queue.h"\n',
        '#include "tensor_queue.h"\n#include "../background/wakeup.h"\n',
        "... and is woken ...",
    ),
    Edit(
        _QUEUE,
        "message_queue_.push(std::move(messages[i]));",
        "message_queue_.push(std::move(messages[i]));\n    background::wakeup.Ring();",
        "... by a tensor to reduce or gather, ...",
    ),
    Edit(
        _QUEUE,
        "  message_queue_.push(std::move(message));\n  return Status::OK();",
        "  message_queue_.push(std::move(message));\n  background::wakeup.Ring();\n  return Status::OK();",
        "... or to broadcast or scatter.",
    ),
    Edit(
        _OPERATIONS,
        "    if (!process_set.initialization_done) {\n      continue;",
        "    if (!process_set.initialization_done || background::turns.Skips(process_set_id)) {\n      continue;",
        "Learners negotiate with the whole job only at its turns, ...",
    ),
    Edit(
        _OPERATIONS,
        "this_process_requested_shutdown, state, process_set)\n            : ResponseList();\n",
        "this_process_requested_shutdown && process_set_id == 0, state, process_set)\n            : ResponseList();\n"
        "    background::turns.Negotiated(state, process_set_id, !response_list.responses().empty());\n",
        "... on which they vote. They also shut down at one, so that the acting ranks hear of it.",
    ),
    Edit(
        "horovod/common/process_set.cc",
        """    MarkProcessSetForRemoval(id);
    // Block until all processes have been able to finalize and deregister
    // this process set.
    while (true) {
      InitializeRegisteredAndRemoveMarkedIfReady_(context, status);
      if (ProcessSetHasJustBeenRemoved()) {
        break;
      } else {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
""",
        "    Get(id).Finalize(status);\n    DeregisterProcessSet(id);\n",
        "Giving up a process set at the end would take all ranks, and abort the process if one is lost.",
    ),
)
EDITS = _REPAIRS + _EXIT_STATUS + _PRIVATE_ENVIRONMENT + _AUTHENTICATION + _DIRECT_SUM + _BACKGROUND_THREAD
# The folders beside this file, and their places in Horovod's source.
_ADDED_FOLDERS = {
    "direct": "horovod/tensorflow/direct",
    "background": "horovod/background",
    "launching": "horovod/launching",
}


def added_files() -> dict[str, str]:
    """Returns the text of the files that we add, by their place in Horovod's source."""
    return {
        f"{place}/{file.name}": file.read_text(encoding="utf-8")
        for folder, place in _ADDED_FOLDERS.items()
        for file in sorted(Path(__file__).with_name(folder).iterdir())
        if file.suffix in (".h", ".cc", ".py")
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
