"""Two hosts on one machine: network namespaces on one link, each with its own name, sshd and disk."""

import contextlib
import shlex
import shutil
import subprocess
import uuid

from tests.cluster.programs import SYSTEM_PATH, call
from tests.support.jobs import BIN, QUICK, Job, factory, wait_for

# A run that takes ten seconds on two ranks however fast the machine is, and little of its time.
SLEEPY = [
    *QUICK,
    *factory("Forever", sleep=0.005),
    "train.env_steps=4096",
    "evaluation.max_episode_steps=5",
    "cluster.threads=1",
]


class Host:
    """One of the two hosts. Both see `folder`, and at the path `local` each sees its own `disk`."""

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
                self._inside = ["--target", server.pid, "--net", "--mount", "--uts", f"--wd={self.folder}"]
                yield
            finally:
                # Everything in this namespace descends from this test.
                if pids := call("ip", "netns", "pids", self.namespace).split():
                    subprocess.run(["sh", "-c", f"kill -9 {' '.join(pids)}"], capture_output=True)


@contextlib.contextmanager
def two_hosts(folder):
    """Yields the hosts alpha and beta, which are joined by one link and can reach each other by ssh."""
    first = Host(folder, "alpha", "192.0.2.1")
    second = Host(folder, "beta", "192.0.2.2")
    hosts = (first, second)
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
        for host in hosts:
            call("ip", "netns", "add", host.namespace)
            cleanup.callback(call, "ip", "netns", "delete", host.namespace)
        peer = ["peer", "name", "eth0", "netns", second.namespace]
        call("ip", "-n", first.namespace, "link", "add", "eth0", "type", "veth", *peer)
        for host in hosts:
            cleanup.enter_context(host.booted())
        yield hosts
