"""The commands inside the container and systemd files, run outside a container, on hosts in network namespaces."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from deploy.namespaces.hosts import RAY_NODE, await_ray_nodes, start_ray_node
from deploy.namespaces.scaling import LPIGD, workers_kept_busy
from lpigd_dist.workers.ray_node import HEALTH_CHECKS
from tests.workers.test_contract import until
from tests.workers.test_ray_nodes import answer, hosts, job, marks  # noqa: F401

DEPLOY = Path(__file__).parents[2] / "deploy"
TOKEN = {"LPIGD_TOKEN": "a-long-token-for-the-deployment-tests"}
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
FITTED = pytest.approx({"size": 3, "rate": 0.223}, rel=0.01)

COMPOSE = yaml.safe_load((DEPLOY / "docker/compose.yaml").read_text())["services"]
DEPLOYMENT, SERVICE = yaml.safe_load_all((DEPLOY / "kubernetes/oracle.yaml").read_text())
[ORACLE] = DEPLOYMENT["spec"]["template"]["spec"]["containers"]
_, RAY_JOB = yaml.safe_load_all((DEPLOY / "kubernetes/rayjob.yaml").read_text())
CLUSTER = RAY_JOB["spec"]["rayClusterSpec"]
[HEAD] = CLUSTER["headGroupSpec"]["template"]["spec"]["containers"]
UNIT = (DEPLOY / "systemd/lpigd-serve.service").read_text().replace("\\\n", "")
ARGUMENTS = {
    "compose oracle": COMPOSE["oracle-a"]["command"],
    "compose coordinator": COMPOSE["coordinator"]["command"],
    "deployment": ORACLE["args"],
    "ray job": shlex.split(RAY_JOB["spec"]["entrypoint"])[2:],
    "unit": shlex.split(re.search("^ExecStart=(.*)", UNIT, re.MULTILINE)[1])[1:],
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_command_line_knows_every_option_in_the_files(name):
    command, *arguments = ARGUMENTS[name]
    usage = subprocess.check_output([*LPIGD, command, "--help"], text=True, env={"COLUMNS": "200"})
    assert {word for word in arguments if word.startswith("--")} <= set(re.findall(r"--[a-z-]+", usage))


def test_the_service_reaches_each_replica_and_the_probes_the_health_port():
    port = {
        option: int(ORACLE["args"][ORACLE["args"].index(option) + 1].split(":")[1])
        for option in ("--listen", "--health-listen")
    }
    named = {entry["name"]: entry["containerPort"] for entry in ORACLE["ports"]}
    [offered] = SERVICE["spec"]["ports"]
    assert SERVICE["spec"]["clusterIP"] == "None"
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["template"]["metadata"]["labels"]
    # A headless Service maps no ports.
    assert offered["port"] == named[offered["targetPort"]] == port["--listen"]
    assert {ORACLE[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")} == {
        port["--health-listen"]
    }


def test_the_ray_job_has_our_health_checks_and_the_images_ray():
    assert {entry["name"]: entry["value"] for entry in HEAD["env"]} == HEALTH_CHECKS
    assert re.search(
        rf"^ray(\[.*\])?=={re.escape(CLUSTER['rayVersion'])}\s", (DEPLOY.parent / "constraints.txt").read_text(), re.M
    )


def test_the_ray_job_can_grow_to_its_workers():
    [group] = CLUSTER["workerGroupSpecs"]
    cpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"])
    workers = int(ARGUMENTS["ray job"][ARGUMENTS["ray job"].index("--workers") + 1])
    assert CLUSTER["enableInTreeAutoscaling"]
    assert group["replicas"] * cpus < workers <= group["maxReplicas"] * cpus


def test_the_image_has_every_extra_that_a_job_can_need():
    extras = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installed = re.search(r"/source\[(.*)\]", (DEPLOY / "docker/Dockerfile").read_text())[1]
    assert {"fmu", "kubernetes", "umbridge"} <= set(installed.split(",")) <= extras.keys()


def test_the_forecast_of_busy_workers_meets_its_efficiency():
    steady, single = workers_kept_busy(call=10, cost=2**-10, round_trip=0.004)
    assert steady == 10240
    assert 10 / (10.004 + single / 1024) >= 0.9 > 10 / (10.004 + (single + 1) / 1024)


@pytest.fixture
def moved(tmp_path, job, hosts):  # noqa: F811
    """Turns a file's arguments into a command, with our folders in place of the mounts and our table of names."""
    tls = tmp_path / "tls"
    subprocess.run([DEPLOY / "certificate", tls, "oracle", "oracle-a", "oracle-b", hosts[1].address], check=True)
    names = [f"{host.address} {name}\n" for host, name in zip(hosts[1:], ["oracle-a", "oracle-b"], strict=False)]
    (tmp_path / "hosts").write_text("".join([*names, *(f"{host.address} oracle\n" for host in hosts[1:])]))
    places = {"/job": job, "/srv/lpigd": job, "/out": tmp_path / "out"}
    places |= dict.fromkeys(["/run/secrets/tls/", "/run/secrets/", "/etc/lpigd/"], f"{tls}/")

    def command(arguments):
        mounted = [re.sub(f"^({'|'.join(places)})", lambda match: str(places[match[0]]), word) for word in arguments]
        return [
            "unshare",
            "-m",
            "sh",
            "-ec",
            'mount --bind "$0" /etc/hosts; exec "$@"',
            tmp_path / "hosts",
            *LPIGD,
            *mounted,
        ]

    return command


def serve(host, command, environment):
    server = host.start(command, environment, stdout=subprocess.PIPE)
    assert server.stdout.readline().startswith("grpcs://")
    return server


def is_healthy(host):
    _, _, *check = COMPOSE["oracle-a"]["healthcheck"]["test"]
    return subprocess.run(host.command([sys.executable, *check]), capture_output=True).returncode == 0


def client(place):
    return ["fit", "/job/job.toml", "--out", "/out", "--json", "--ca", "/run/secrets/tls.crt", "--on", place]


@pytest.mark.slow
def test_the_compose_services_fit_together(hosts, moved, marks):  # noqa: F811
    assert not is_healthy(hosts[1])
    for host, name in zip(hosts[1:], ["oracle-a", "oracle-b"], strict=False):
        serve(host, moved(COMPOSE[name]["command"]), TOKEN)
        until(lambda host=host: is_healthy(host))
    assert answer(hosts[0].start(moved([*COMPOSE["coordinator"]["command"], "--json"]), TOKEN, **PIPES))[0] == FITTED
    assert {mark.name for mark in marks.iterdir()} == {host.address for host in hosts[1:3]}


@pytest.mark.slow
def test_one_name_reaches_every_replica_of_the_deployment(hosts, moved, marks):  # noqa: F811
    for host in hosts[1:]:
        serve(host, moved(ORACLE["args"]), TOKEN)
        until(lambda host=host: is_healthy(host))
    place = f"grpcs://{SERVICE['metadata']['name']}:{SERVICE['spec']['ports'][0]['port']}"
    assert answer(hosts[0].start(moved(client(place)), TOKEN, **PIPES))[0] == FITTED
    assert {mark.name for mark in marks.iterdir()} == {host.address for host in hosts[1:]}


@pytest.mark.slow
def test_the_units_server_serves_a_named_token_and_stops_cleanly(hosts, moved, tmp_path):  # noqa: F811
    (tmp_path / "tls" / "tokens.toml").write_text(f'alice = "{TOKEN["LPIGD_TOKEN"]}"')
    server = serve(hosts[1], moved(ARGUMENTS["unit"]), {})
    assert answer(hosts[0].start(moved(client(f"grpcs://{hosts[1].address}:50051")), TOKEN, **PIPES))[0] == FITTED
    server.terminate()
    assert server.wait() == 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_ray_jobs_entrypoint_runs_through_rays_job_server(hosts, job, marks, tmp_path):  # noqa: F811
    if not importlib.util.find_spec("aiohttp_cors"):
        pytest.skip("needs the extra `kubernetes`, for Ray's job server")
    head, node = hosts[:2]
    path = f"{DEPLOY / 'kubernetes'}{os.pathsep}{os.environ['PATH']}"
    environment = {"RAY_AUTH_TOKEN": "for-this-test", "HOME": str(tmp_path), "PATH": path}
    options = [f"--{name}={value}" for name, value in CLUSTER["headGroupSpec"]["rayStartParams"].items()]
    # With its agent's ports given, the raylet does not wait for them, and so survives a slow start.
    options += [
        "--dashboard-agent-listen-port=52365",
        "--dashboard-agent-grpc-port=52366",
        "--metrics-export-port=8080",
    ]
    with (tmp_path / "head.log").open("w") as log:
        command = [*RAY_NODE, "--head", f"--node-ip-address={head.address}", *options]
        head.start(command, environment | {"PYTHONUNBUFFERED": "1"}, stdout=log)
    until(lambda: "Ray runtime started" in (tmp_path / "head.log").read_text())  # a node waits only 30 s for it
    joining = environment | {"RAY_ADDRESS": f"{head.address}:6379"}
    start_ray_node(node, joining)
    await_ray_nodes(head, joining, 2)
    entrypoint = RAY_JOB["spec"]["entrypoint"].replace(" /job", f" {job}").replace(" /out", f" {tmp_path}/out")
    assert entrypoint.split()[1] == RAY_JOB["spec"]["jobId"]

    def outcome(name):
        """Submit as the operator's submitter does. The operator retries a job only if it is FAILED."""
        words = entrypoint.replace(RAY_JOB["spec"]["jobId"], name).split()
        ray, address = [Path(sys.executable).with_name("ray"), "job"], ["--address", "http://127.0.0.1:8265"]
        head.run([*ray, "submit", *address, "--submission-id", name, "--no-wait", "--", *words], environment)
        log = head.run([*ray, "logs", *address, "--follow", name], environment)
        return re.search("succeeded|stopped|failed", head.run([*ray, "status", *address, name], environment))[0], log

    assert outcome("good")[0] == "succeeded"
    assert json.loads((tmp_path / "out/fit/result.json").read_text())["parameters"] == FITTED
    assert [mark.name for mark in marks.iterdir()] == [node.address]
    (job / "model.py").write_text("def simulate(x, theta):\n    raise RuntimeError('no licence')")
    assert outcome("broken")[0] == "failed"
    (job / "data.csv").unlink()
    status, log = outcome("mistaken")
    assert (status, "data.csv" in log) == ("stopped", True)
