"""Run `lpigd bench scaling` for Ray and for gRPC on hosts in network namespaces, and say what one coordinator can do.

From the root of the checkout, as root:  python -m deploy.namespaces.scaling
"""

import argparse
import json
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from deploy.namespaces.hosts import Host, await_ray_nodes, network, start_ray_head, start_ray_node
from lpigd_dist.bench.workers.rig import SLEEPER_JOB

LPIGD = (sys.executable, "-m", "lpigd_dist")
CALL_SECONDS = (0.2, 1, 10, 60)
EFFICIENCY = 0.9

Place = Iterator[tuple[list[str], Mapping[str, str]]]  # the options and the environment that reach the workers


@contextmanager
def ray_cluster(coordinator: Host, hosts: list[Host], workers: int) -> Place:
    environment = start_ray_head(coordinator, "--num-cpus=0")
    for host in hosts:
        start_ray_node(host, environment, f"--num-cpus={workers}")
    await_ray_nodes(coordinator, environment, 1 + len(hosts))
    yield ["--on", "ray"], environment


@contextmanager
def grpc_servers(coordinator: Host, hosts: list[Host], workers: int) -> Place:
    environment = {"LPIGD_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory() as folder:
        certificate = [str(Path(__file__).parents[1] / "certificate"), folder, *(host.address for host in hosts)]
        subprocess.run(certificate, check=True, capture_output=True)
        tls = ["--tls-cert", f"{folder}/tls.crt", "--tls-key", f"{folder}/tls.key"]
        options = ["--ca", f"{folder}/tls.crt"]
        for host in hosts:
            serve = [*LPIGD, "serve", str(SLEEPER_JOB), "--listen", f"{host.address}:50051", "--workers", str(workers)]
            server = host.start([*serve, *tls], environment, stdout=subprocess.PIPE)
            if not (server.stdout and server.stdout.readline()):
                raise RuntimeError(f"the server on {host.address} did not start")
            options += ["--on", f"grpcs://{host.address}:50051"]
        yield options, environment


def workers_kept_busy(call: float, cost: float, round_trip: float) -> tuple[int, int]:
    """Workers that one coordinator keeps busy, if it spends `cost` seconds on a call that takes `call` seconds.

    In a long round it can turn over 1 / cost calls a second, and each worker needs 1 / call. The worst case is a round
    of one call for each of n workers, which takes call + round_trip + n * cost. The second count keeps that efficient.
    """
    return int(call / cost), max(0, int((call / EFFICIENCY - call - round_trip) / cost))


def forecast(name: str, results: Path) -> str:
    points = [point for point in json.loads(results.read_text())["results"] if point["kind"] == "strong"]
    widest = max(points, key=lambda point: point["workers"])
    cost, round_trip = widest["coordinator_seconds_per_call"], widest["round_trip_seconds"]
    lines = [
        f"{name}: at {widest['workers']} workers, a call costs the coordinator {cost * 1e3:.2f} ms of CPU and a round "
        f"trip takes {round_trip * 1e3:.2f} ms. Extrapolated, it keeps busy:",
        f"{'seconds a call':>16}{'in long rounds':>18}{f'at {EFFICIENCY:.0%}, one call each':>26}",
    ]
    for call in CALL_SECONDS:
        steady, single = workers_kept_busy(call, cost, round_trip)
        lines.append(f"{call:>16g}{steady:>18,}{single:>26,}")
    return "\n".join(lines)


def main() -> None:
    places = {"ray": ray_cluster, "grpc": grpc_servers}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to lpigd bench scaling.")
    parser.add_argument(
        "--hosts", type=int, default=4, choices=range(1, 17), metavar="N", help="besides the coordinator's"
    )
    parser.add_argument("--per-host", type=int, default=8, choices=range(1, 65), metavar="N", help="workers on each")
    parser.add_argument("--only", choices=places)
    parser.add_argument("--out", type=Path, default=Path("lpigd-out/namespaces"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the namespaces are removed
    arguments, passed_on = parser.parse_known_args()
    most = arguments.hosts * arguments.per_host
    chosen = any(option.startswith("--workers") for option in passed_on)
    counts = [] if chosen else [f"--workers={max(1, most // share)}" for share in (4, 2, 1)]
    for name in [arguments.only] if arguments.only else places:
        out = arguments.out / name
        with (
            network(1 + arguments.hosts) as (coordinator, *hosts),
            places[name](coordinator, hosts, arguments.per_host) as (options, environment),
        ):
            bench = [*LPIGD, "bench", "scaling", *options, *counts, "--out", str(out), *passed_on]
            print(coordinator.run(bench, environment))
        print(forecast(name, out / "scaling.json"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
