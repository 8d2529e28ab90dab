"""A network that fails silently, between hosts in namespaces of their own that have no route out."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lpigd_dist.workers.scheduler import Scheduler
from tests.service.hosting import HOLD, SLEEP, Host, await_workers, calls, connect, gone, until

NEAR, FAR, PORT = "10.9.0.1", "10.9.0.2", 50051
ISOLATED = ("unshare", "--map-root-user", "--net", "--mount")


def run(*command):
    subprocess.run(" ".join(map(str, command)).split(), check=True)


def scenario(folder):
    """Two replicas behind one name, of which the far one is cut off in the middle of a call."""
    (folder / "hosts").write_text(f"{NEAR} oracle.test\n{FAR} oracle.test\n")
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    near, far = Host(folder / "near"), Host(folder / "far")
    with contextlib.ExitStack() as stack:
        for host, prefix in ((near, ()), (far, ("unshare", "--net"))):
            stack.callback(host.kill)
            host.start("--insecure", listen=f"0.0.0.0:{PORT}", prefix=prefix)
        there = f"nsenter --net --target {far.process.pid}"
        run("ip link add near type veth peer name far netns", far.process.pid)
        for where, device, address in (("", "near", NEAR), (there, "far", FAR)):
            run(where, f"ip address add {address}/24 dev {device}")
            run(where, f"ip link set {device} up")
            run(where, "ip link set lo up")
        backend = stack.enter_context(connect(f"grpc://oracle.test:{PORT}"))
        backend.start(next(name for name in await_workers(backend, 2) if FAR in name), calls((HOLD, 1)))
        worker = far.holder(1)

        run(there, "ip address flush dev far")  # packets vanish both ways, and neither end is told
        cut = time.monotonic()
        (death,) = until(lambda: backend.wait(0.1))
        noticed = time.monotonic() - cut
        until(lambda: gone(worker))
        freed = time.monotonic() - cut

        run(there, f"ip address add {FAR}/24 dev far")
        await_workers(backend, 2)
        replies = Scheduler(backend, 2).run(calls(*[(SLEEP, 2)] * 6))
        used = [2 in host.calls for host in (near, far)]
        warned = "without TLS" in far.log
    return {"noticed": noticed, "freed": freed, "ok": [death.blameless, not replies.failures, *used, warned]}


@pytest.mark.slow
def test_a_partitioned_server_is_noticed_within_ten_seconds_and_used_again_afterwards(tmp_path):
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [*ISOLATED, sys.executable, __file__, tmp_path]
    found = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    print(found)
    assert all(found["ok"])
    assert 1 < found["noticed"] < 10
    assert found["freed"] < 30


if __name__ == "__main__":
    print(json.dumps(scenario(Path(sys.argv[1]))))
