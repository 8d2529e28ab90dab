"""`ray start`, less what it has no option to turn off. `ray_node` runs this in a process of its own.

These changes reach into Ray's private modules. So they run only on the releases that `ray_release` names, on which
tests have traced a node's sockets.
"""

import os
import socket
import sys
from typing import Any

from ray import _raylet
from ray._private import node, services, utils
from ray.scripts import scripts

from lpigd_dist.workers.ray_node import LOOPBACK

# Where the raylet reads the ports of the dashboard's agent. -1 is the agent's own word for a service that it lacks.
AGENT_PORTS = ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME")


class Node(node.Node):
    def start_api_server(self, **options: Any) -> None:
        if self._ray_params.include_dashboard is not False:  # even then Ray starts one, which takes a second
            super().start_api_server(**options)

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        """The raylet waits for its agents' ports, and dies after 15 s: too soon on a busy machine or a slow disk."""
        if utils.get_dashboard_dependency_error():
            raylet: Any = _raylet
            for name in AGENT_PORTS:
                raylet.persist_port(self._session_dir, self._node_id, getattr(raylet, name), -1)
        if sys.platform == "linux" and not self._ray_params.runtime_env_agent_port:
            # Linux lets the agent bind a port that is held in this way, and gives it to nobody else.
            family, kind, _, _, address = socket.getaddrinfo(self.node_ip_address, 0, type=socket.SOCK_STREAM)[0]
            self._held_port = socket.socket(family, kind)
            self._held_port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._held_port.bind(address)
            self._ray_params.runtime_env_agent_port = self._held_port.getsockname()[1]
        super().start_raylet(*arguments, **options)


def trim(parameters: Any, head: bool) -> None:
    """Ray calls this with the parsed options, before it starts anything."""
    del os.environ["RAY_START_HOOK"]
    node.Node = Node  # type: ignore[misc]
    # Even when it is told its address, Ray looks up the route to a public DNS server, here and in its agents.
    look_up = services.get_node_ip_address
    services.get_node_ip_address = lambda address=None: parameters.node_ip_address or look_up(address)
    os.environ.update(LOOPBACK)  # the node's processes are told where to listen, so for them it ends that look-up alone
    # On finding a TPU, or in older releases any of several other devices, Ray asks the metadata address about it.
    parameters.resources = {"TPU": 0, **(parameters.resources or {})}
    if not any(option.startswith("--ray-client-server-port") for option in sys.argv):
        parameters.ray_client_server_port = None  # its default port is fixed
    if parameters.include_dashboard is False:
        utils.get_dashboard_dependency_error = lambda: ImportError("no dashboard")  # nor its agent's servers


if __name__ == "__main__":
    os.environ["RAY_START_HOOK"] = "__main__.trim"
    scripts.start.main(prog_name="ray start")
