"""What our port of horovodrun tells its ranks and nobody else, whom it believes, and the status that it ends with."""

import base64
import contextlib
import hmac
import http.client
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hvd_rl.cluster.horovod import launching
from hvd_rl.cluster.horovod.launching import shell
from tests.cluster.programs import call, require
from tests.support.jobs import Job, wait_for

SECRET = "planted-9f41c7"
ENVIRONMENT = {
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWKWARD": f'it\'s "{SECRET}" $HOME `date` \\ ; \n}}\n é',
    "simulator.licence-key": f"{SECRET} with ${{HOME}} in it",
    "EMPTY": "",
}
# A rank that notes its environment, and stays until it is told to go. SIGTERM ends it as it ends a stopped job.
RANK = """
import json, os, pathlib, signal, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(75))
note = pathlib.Path(os.environ["HOROVOD_RANK"])
note.write_text(json.dumps(dict(os.environ)))
note.rename(f"{note}.json")
while not os.path.exists("go"):
    time.sleep(0.05)
"""
TWO_HOSTS = ["horovodrun", "--disable-cache", "--start-timeout", 300, "-np", 2, "-H", "alpha:1,beta:1"]


def follow_start(job, folder):
    """Returns both ranks' environments, and every command line that the job had until they ran."""
    command_lines = set()

    def have_started():
        for process in job.processes() + psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                command_lines.add(" ".join(process.cmdline()))
        assert job.process.poll() is None, job.finish().err
        return all((folder / f"{rank}.json").exists() for rank in (0, 1))

    wait_for(have_started)
    have_started()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)], command_lines


def assert_told_only_to_the_ranks(job, folder):
    environments, command_lines = follow_start(job, folder)
    (folder / "go").touch()
    assert job.finish().status == 0, job.err
    for environment in environments:
        assert {name: environment.get(name) for name in ENVIRONMENT} == ENVIRONMENT
    public_text = "\n".join([*command_lines, job.out, job.err])
    assert "signal.SIGTERM" in public_text
    assert SECRET not in public_text
    assert environments[0]["HOROVOD_JOB_KEY"] not in public_text


def test_the_environment_reaches_the_ranks_and_no_command_line_or_log(tmp_path):
    command = ["--verbose", "-np", 2, sys.executable, "-c", RANK]
    with Job(*command, program="horovodrun", env=ENVIRONMENT, cwd=tmp_path) as job:
        assert_told_only_to_the_ranks(job, tmp_path)


def test_the_store_takes_only_requests_that_are_signed_with_the_jobs_key(tmp_path):
    with Job("-c", RANK, program="python", ranks=2, cwd=tmp_path) as job:
        (environment, _), _ = follow_start(job, tmp_path)
        job_key = environment["HOROVOD_JOB_KEY"]

        def ask(method, body=b"", key=None, signed_body=None):
            store = http.client.HTTPConnection("127.0.0.1", int(environment["HOROVOD_GLOO_RENDEZVOUS_PORT"]))
            message = f"{method} /scope/name\n".encode() + (signed_body or body)
            headers = (
                {"Horovod-Signature": hmac.new(key.encode(), message, "sha256").hexdigest()} if key else {}
            )
            with contextlib.closing(store):
                store.request(method, "/scope/name", body, headers)
                response = store.getresponse()
                return response.status, response.read()

        assert ask("PUT", b"ours", job_key)[0] == 200
        assert [ask(method)[0] for method in ("GET", "PUT", "DELETE", "HEAD")] == [403] * 4
        assert ask("PUT", b"theirs", "another job's key")[0] == 403
        assert ask("PUT", b"theirs", job_key, signed_body=b"ours")[0] == 403
        assert ask("GET", key=job_key) == (200, b"ours")
        (tmp_path / "go").touch()
        assert job.finish().status == 0
    assert job.err.count("not signed with this job's key") == 1


@pytest.mark.parametrize("tries", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_after_sigterm_the_launcher_fails_and_reports_each_ranks_own_status(tmp_path, tries):
    for number in range(tries):
        folder = tmp_path / str(number)
        folder.mkdir()
        with Job("-c", RANK, program="python", ranks=2, cwd=folder) as job:
            follow_start(job, folder)
            job.process.terminate()
            assert job.finish().status == 1
        assert job.out.count("exit with status code 75") == 2, job.out


@pytest.mark.slow
def test_a_rank_that_outlasts_the_grace_period_is_killed_and_fails_the_job(tmp_path):
    deaf_rank = RANK.replace("lambda *_: os._exit(75)", "signal.SIG_IGN")
    with Job("-c", deaf_rank, program="python", ranks=2, cwd=tmp_path) as job:
        follow_start(job, tmp_path)
        job.process.terminate()
        assert job.finish().status == 1
    assert job.out.count("exit with status code") == 2, job.out


@pytest.mark.parametrize("kept_share", [0, 0.5, 0.999])
def test_a_script_that_does_not_arrive_whole_runs_nothing_and_fails(tmp_path, kept_share):
    script = shell.script(f"touch {tmp_path}/ran", ENVIRONMENT)
    part = script[: int(len(script) * kept_share)]
    assert subprocess.run(shell.RUN_SCRIPT, shell=True, input=part.encode(), capture_output=True).returncode
    assert not (tmp_path / "ran").exists()


def test_a_shell_that_keeps_a_name_for_itself_still_runs_the_rank():
    script = shell.script("printenv LAST", {"UID": "7", "SHELLOPTS": "x", "LAST": "arrived"})
    assert call("bash", "--posix", "-c", script) == "arrived"


@pytest.mark.slow
def test_the_ranks_signatures_are_hmac_sha256_at_every_length_of_key_and_message(tmp_path):
    require("c++")
    (tmp_path / "sign.cc").write_text(
        '#include <iostream>\n#include "signature.h"\n'
        "int main() { for (int length = 0; length < 200; ++length) "
        'std::cout << horovod::launching::SignatureHeader("PUT", "/a/b", std::string(length, \'\\xe9\')); }'
    )
    call("c++", "-I", Path(launching.__file__).parent, tmp_path / "sign.cc", "-o", tmp_path / "sign")
    for key in ("k", "k" * 64, "k" * 65):
        messages = [b"PUT /a/b\n" + b"\xe9" * length for length in range(200)]
        expected = [
            f"Horovod-Signature: {hmac.new(key.encode(), text, 'sha256').hexdigest()}" for text in messages
        ]
        assert call(tmp_path / "sign", env={"HOROVOD_JOB_KEY": key}).splitlines() == expected


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--network-interface", "eth0"]], ids=["found", "named"])
def test_over_ssh_too_the_environment_is_private_and_the_store_is_on_the_jobs_interface(
    hosts, folder, options
):
    with hosts[0].start(
        *TWO_HOSTS, "--verbose", *options, sys.executable, "-c", RANK, env=ENVIRONMENT
    ) as job:
        # The search for an interface is over by the time that the ranks run.
        _, command_lines = follow_start(job, folder)
        key = json.loads((folder / "1.json").read_text())["HOROVOD_JOB_KEY"]
        listening = [line.split()[3] for line in hosts[0].call("ss", "-Htln").splitlines()]
        assert_told_only_to_the_ranks(job, folder)
    assert {address.rpartition(":")[0] for address in listening} == {hosts[0].address}
    assert len(listening) == 2  # sshd and the store
    searches = [line for line in command_lines if "horovod.runner.task_fn" in line]
    assert bool(searches) == (not options)
    for line in searches:
        assert key.encode() not in base64.b64decode(line.split()[-1])


@pytest.mark.slow
def test_ssh_takes_a_new_host_and_refuses_it_once_its_key_has_changed(hosts, folder):
    def launch():
        with hosts[0].start(*TWO_HOSTS, "--network-interface", "eth0", "hostname") as job:
            return job.finish()

    assert "beta" in launch().out
    # The test's other key stands for the one that beta had before.
    (folder / "known").write_text(f"beta {(folder / 'key.pub').read_text()}")
    refused = launch()
    assert refused.status == 1
    assert "REMOTE HOST IDENTIFICATION HAS CHANGED" in refused.out
    assert "Traceback" not in refused.err

    call("ssh-keygen", "-f", folder / "known", "-R", "beta")  # as ssh advises
    config = folder / "ssh_config"
    lenient_config = config.read_text()
    config.write_text(f"StrictHostKeyChecking yes\n{lenient_config}")
    assert launch().status == 1
    config.write_text(lenient_config)
    assert launch().status == 0


@pytest.mark.slow
def test_hosts_whose_interfaces_have_unequal_names_are_refused(hosts):
    hosts[1].set_link("down")
    hosts[1].call("ip", "link", "set", "eth0", "name", "ens5", "up")
    with hosts[0].start(*TWO_HOSTS, "hostname", env={"PYTHONUNBUFFERED": ""}) as job:
        assert job.finish(40).status == 1
    assert "with the same name across all of the hosts" in job.out
