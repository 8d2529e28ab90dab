"""Several hosts on one Linux machine: network namespaces on a bridge, with no route out. Needs root and iproute2."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Command = Sequence[str | os.PathLike[str]]

RAY_NODE = (sys.executable, "-m", "lpigd_dist.workers.ray_node")
RAY_PORT, CLIENT_PORT = 6379, 10001


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    scratch: str  # for what a killed host leaves
    stack: contextlib.ExitStack

    def command(self, command: Command) -> Command:
        return ["nsenter", f"--net=/run/netns/{self.namespace}", *command]  # `ip netns exec` would hide the cgroups

    def start(self, command: Command, environment: Mapping[str, str], **options: Any) -> subprocess.Popen[str]:
        """Run a command here in the background, until the network is taken down."""
        # Linux shares the CPUs out by session, so a busy host does not starve another.
        variables = self._variables(environment)
        process = subprocess.Popen(self.command(command), env=variables, text=True, start_new_session=True, **options)
        self.stack.callback(_end, process)
        return process

    def run(self, command: Command, environment: Mapping[str, str]) -> str:
        """Run a command here to its end, and return its output."""
        return subprocess.check_output(self.command(command), env=self._variables(environment), text=True)

    def pids(self) -> list[int]:
        return [int(pid) for pid in _ip("netns", "pids", self.namespace).split()]

    def kill(self) -> None:
        """As at a preemption: every process ends at once."""
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def partition(self) -> None:
        """Take the host off the bridge. Its link stays up, so packets vanish without an error."""
        switch, _, number = self.namespace.rpartition("-")
        _ip("-n", switch, "link", "set", f"port{number}", "nomaster")

    def _variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {**os.environ, "TMPDIR": self.scratch, **environment}


@contextlib.contextmanager
def network(count: int) -> Iterator[list[Host]]:
    """Hosts 10.0.0.1, 10.0.0.2 and so on. The bridge has a namespace too, so the machine's network is untouched."""
    switch = f"lpigd-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short enough for Ray's sockets
        _add_namespace(switch, stack)
        _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        hosts = [Host(f"{switch}-{number}", f"10.0.0.{number}", scratch, stack) for number in range(1, count + 1)]
        for number, host in enumerate(hosts, 1):
            _add_namespace(host.namespace, stack)
            stack.callback(host.kill)
            _ip("-n", switch, "link", "add", f"port{number}", "type", "veth", "peer", "eth0", "netns", host.namespace)
            _ip("-n", switch, "link", "set", f"port{number}", "master", "bridge0", "up")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                _ip("-n", host.namespace, "link", "set", link, "up")
        yield hosts


def start_ray_head(host: Host, *options: str) -> dict[str, str]:
    """Start a head, and return the environment in which to join it."""
    environment = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    head = ["--head", f"--node-ip-address={host.address}", f"--port={RAY_PORT}", "--include-dashboard=false"]
    host.start([*RAY_NODE, *head, *options], environment, stdout=subprocess.DEVNULL)
    return environment | {"RAY_ADDRESS": f"{host.address}:{RAY_PORT}"}


def start_ray_node(host: Host, environment: Mapping[str, str], *options: str, prefix: Command = ()) -> None:
    join = [f"--address={environment['RAY_ADDRESS']}", f"--node-ip-address={host.address}"]
    host.start([*prefix, *RAY_NODE, *join, *options], environment, stdout=subprocess.DEVNULL)


def await_ray_nodes(head: Host, environment: Mapping[str, str], count: int) -> None:
    script = f"from lpigd_dist.workers.ray_cluster import await_nodes; print(await_nodes({count}))"
    if (joined := int(head.run([sys.executable, "-c", script], environment))) < count:
        raise RuntimeError(f"only {joined} of {count} Ray nodes have joined")


def _add_namespace(name: str, stack: contextlib.ExitStack) -> None:
    _ip("netns", "add", name)
    stack.callback(_ip, "netns", "delete", name)


def _ip(*arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments], text=True)


def _end(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.communicate(timeout=20)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
