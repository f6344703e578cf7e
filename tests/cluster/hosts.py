"""Hosts on one machine: network namespaces on one switch, each with its own name, sshd and disk."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import uuid

from tests.cluster.programs import SYSTEM_PATH, call
from tests.support.jobs import BIN, QUICK, Job, factory, wait_for

NAMES = ("alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta")
# A run that takes ten seconds on two ranks however fast the machine is, and little of its time.
SLEEPY = [
    *QUICK,
    *factory("Forever", sleep=0.005),
    "train.env_steps=4096",
    "evaluation.max_episode_steps=5",
    "cluster.threads=1",
]


class Host:
    """One of the hosts. All see `folder`, and at the path `local` each sees its own `disk`."""

    def __init__(self, folder, name, address):
        self.folder = folder
        self.name = name
        self.address = address
        self.local = folder / "local"
        self.disk = folder / f"disk-{name}"
        self.namespace = f"hvd-rl-{uuid.uuid4().hex[:8]}"

    def start(self, *command, env=None, programs=BIN):
        path = f"{self.folder / 'bin'}:{programs}:{SYSTEM_PATH}"
        env = {"PATH": path, "HOME": str(self.folder)} | (env or {})
        return Job(*self._inside, *command, program=shutil.which("nsenter"), env=env)

    def call(self, *command, **options):
        return call("nsenter", *self._inside, *command, **options)

    def set_link(self, state):
        call("ip", "-n", self.namespace, "link", "set", "eth0", state)

    def kill_all_but_sshd(self):
        for pid in map(int, call("ip", "netns", "pids", self.namespace).split()):
            if pid != self._sshd_pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    @contextlib.contextmanager
    def booted(self):
        self.disk.mkdir()
        call("ip", "-n", self.namespace, "address", "add", f"{self.address}/24", "dev", "eth0")
        call("ip", "-n", self.namespace, "link", "set", "lo", "up")
        self.set_link("up")
        settings = {
            "ListenAddress": self.address,
            "HostKey": self.folder / "host-key",
            "AuthorizedKeysFile": self.folder / "key.pub",
            "PasswordAuthentication": "no",
            "StrictModes": "no",
            "PidFile": "none",
            "SetEnv": f"HOME={self.folder}",
        }
        sshd = [shutil.which("sshd", path=SYSTEM_PATH), "-D", "-e", "-f", "/dev/null"]
        steps = [
            ["hostname", self.name],
            ["mount", "--bind", self.disk, self.local],
            ["mount", "--bind", self.folder / "hosts", "/etc/hosts"],
            ["mount", "-t", "tmpfs", "none", "/run"],
            ["mount", "-t", "tmpfs", "none", "/dev/shm"],
            ["mkdir", "/run/sshd"],
            ["exec", *sshd, *(f"-o{name}={value}" for name, value in settings.items())],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        boot = ["netns", "exec", self.namespace, "unshare", "--mount", "--uts", "sh", "-c", script]
        log = self.folder / f"sshd-{self.name}.log"
        with (
            log.open("w") as output,
            subprocess.Popen([shutil.which("ip", path=SYSTEM_PATH), *boot], stderr=output) as server,
        ):
            try:
                wait_for(lambda: "listening" in log.read_text() or server.poll() is not None)
                assert server.poll() is None, log.read_text()
                self._sshd_pid = server.pid
                self._inside = ["--target", server.pid, "--net", "--mount", "--uts", f"--wd={self.folder}"]
                yield
            finally:
                # Everything in this namespace descends from this test.
                if pids := call("ip", "netns", "pids", self.namespace).split():
                    subprocess.run(["sh", "-c", f"kill -9 {' '.join(pids)}"], capture_output=True)


@contextlib.contextmanager
def some_hosts(folder, count=2):
    """Yields the hosts alpha, beta and so on, which can reach each other by ssh."""
    hosts = [Host(folder, name, f"192.0.2.{number}") for number, name in enumerate(NAMES[:count], 1)]
    switch = f"hvd-rl-{uuid.uuid4().hex[:8]}"
    for name in ("local", "bin"):
        (folder / name).mkdir()
    for key in ("key", "host-key"):
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    names = "".join(f"{host.address} {host.name}\n" for host in hosts)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    # Stands in for ~/.ssh, which a test must leave alone.
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/key\nUserKnownHostsFile {folder}/known\nStrictHostKeyChecking no\nLogLevel ERROR\n"
    )
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
    (folder / "bin/ssh").chmod(0o755)
    with contextlib.ExitStack() as cleanup:
        for namespace in (switch, *(host.namespace for host in hosts)):
            call("ip", "netns", "add", namespace)
            cleanup.callback(call, "ip", "netns", "delete", namespace)
        call("ip", "-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for host in hosts:
            peer = ["peer", "name", "eth0", "netns", host.namespace]
            call("ip", "-n", switch, "link", "add", f"to-{host.name}", "type", "veth", *peer)
            call("ip", "-n", switch, "link", "set", f"to-{host.name}", "master", "bridge0", "up")
        for host in hosts:
            cleanup.enter_context(host.booted())
        yield hosts
