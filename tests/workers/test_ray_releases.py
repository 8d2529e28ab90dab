"""Every release of Ray that we start, and the lowest and newest that we join, each installed for real."""

import functools
import json
import re
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from lpigd_dist.backends import open_backend
from lpigd_dist.errors import JobError
from lpigd_dist.workers import ray_node, ray_release
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.ray_release import FIRST_STARTED, LAST_STARTED
from tests.workers.test_contract import actor, until
from tests.workers.test_ray_cluster import trace_private_ray
from tests.workers.test_ray_nodes import answer, failure, hosts, job, marks, start_fit, trace_two_nodes  # noqa: F401

ROOT = Path(__file__).parents[2]
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
RAYS = [requirement for requirement in map(Requirement, DEPENDENCIES) if requirement.name == "ray"]
LOWEST = re.fullmatch(r">=([\d.]+)", str(RAYS[0].specifier))[1] + ".0"
STARTED = [f"2.{minor}.*" for minor in range(FIRST_STARTED[1], LAST_STARTED[1] + 1)]
NEWEST = "2.*"
FITTED = pytest.approx({"size": 3, "rate": 0.223}, rel=0.01)


@pytest.mark.parametrize(
    ("system", "machine", "python", "newest"),
    [
        ("linux", "x86_64", "3.11", "2.99"),
        ("linux", "aarch64", "3.14", "2.99"),
        ("darwin", "arm64", "3.14", "2.99"),
        ("darwin", "x86_64", "3.13", "2.49.2"),
        ("win32", "AMD64", "3.12", "2.99"),
        ("darwin", "x86_64", "3.14", None),
        ("win32", "ARM64", "3.12", None),
        ("linux", "ppc64le", "3.11", None),
        ("linux", "x86_64", "3.15", None),
    ],
)
def test_ray_is_required_only_where_it_has_wheels(system, machine, python, newest):
    place = {"sys_platform": system, "platform_machine": machine, "python_version": python}
    allowed = [max(ray.specifier.filter(["2.49.2", "2.99"])) for ray in RAYS if ray.marker.evaluate(place)]
    assert allowed == ([newest] if newest else [])


@pytest.mark.parametrize("on", ["ray", "ray://127.0.0.1:1"])
def test_without_ray_the_error_says_so(on, tmp_path, monkeypatch):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(ray_release, "version", absent)
    with pytest.raises(JobError, match=r"Ray is not installed.* only where it has wheels"):
        open_backend(actor(tmp_path), RunSettings(on=(on,)))


@pytest.mark.parametrize("release", ["2.54.1", f"2.{LAST_STARTED[1] + 1}.0", "3.0.0.dev0"])
def test_a_release_that_was_not_traced_is_never_started(release, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ray_release, "version", lambda _: release)
    monkeypatch.setattr(ray_node, "new_folder", pytest.fail)
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(JobError, match=f"Ray {release} is installed, but lpigd starts only.*RAY_ADDRESS"):
        open_backend(actor(tmp_path), RunSettings(on=("ray",)))
    assert ray_node.main(["--head"]) == 2
    assert f"Ray {release} is installed" in capsys.readouterr().err


@pytest.fixture(scope="session")
def python_with(tmp_path_factory):
    """The interpreter of an environment with that release of Ray, and all else from the present one."""
    uv = pytest.importorskip("uv", reason="needs uv").find_uv_bin()

    @functools.cache
    def install(release):
        folder = tmp_path_factory.mktemp("ray")
        subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder], check=True)
        subprocess.run([uv, "pip", "install", "-q", "-p", folder, "--no-deps", f"ray=={release}"], check=True)
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "rest.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
        # The second autoscaler reads this file of defaults for the provider for tests, but wheels leave it out.
        (packages / "ray/autoscaler/_private/fake_multi_node/example.yaml").write_text("{}")
        # A raylet gives its agents 15 s, which on a busy machine is too little to compile them as well.
        subprocess.run([folder / "bin/python", "-c", "import ray.dashboard.agent, ray.scripts.scripts"], check=True)
        return folder / "bin" / "python"

    return install


def release_of(python):
    script = "from importlib.metadata import version; print(version('ray'))"
    return subprocess.check_output([python, "-c", script], text=True).strip()


def start_stock_head(host, python, folder, *options, **variables):
    """A plain `ray start` without a token, on loopback and told to report nothing. Returns how to join it."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"HOME": str(folder), **ray_node.QUIET, **ray_node.LOOPBACK}
    own = {"RAY_AUTH_MODE": "disabled", "PYTHONUNBUFFERED": "1", **variables}
    start = [python.with_name("ray"), "start", "--head", "--block", "--include-dashboard=false", *options]
    with (folder / "head.log").open("w") as log:
        head = host.start([*start, '--resources={"TPU": 0}'], environment | own, stdout=log, stderr=log)
    until(lambda: "--block" in (folder / "head.log").read_text() or head.poll() is not None)
    assert head.poll() is None, (folder / "head.log").read_text()
    return environment | {"RAY_ADDRESS": "127.0.0.1:6379"}


@pytest.mark.slow
@pytest.mark.parametrize("release", STARTED)
def test_a_private_ray_stays_on_loopback(release, python_with, tmp_path):
    trace_private_ray(python_with(release), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("release", STARTED)
def test_our_nodes_contact_nothing_but_each_other_and_demand_the_token(release, python_with, hosts, job, tmp_path):  # noqa: F811
    trace_two_nodes(python_with(release), hosts, job, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("release", "other"), [(LOWEST, NEWEST), (NEWEST, LOWEST)])
def test_a_stock_cluster_is_joined_and_a_mismatch_names_both_releases(release, other, python_with, hosts, job):  # noqa: F811
    host, same, different = hosts[0], python_with(release), python_with(other)
    environment = start_stock_head(host, same, job.parent, "--num-cpus=1", "--ray-client-server-port=10001")
    for number, on in enumerate(["ray", "ray://127.0.0.1:10001"]):
        assert answer(start_fit(host, environment, job, f"out{number}", "--on", on, python=same))[0] == FITTED
        status, message = failure(start_fit(host, environment, job, "refused", "--on", on, python=different))
        assert status == 1
        assert f"process has Ray {release_of(different)} and" in message
        # The newest client port fails on the oldest client's first message, before it has said what it is.
        is_untold = on != "ray" and other == LOWEST
        assert (
            "`ray --version` on its head" if is_untold else f"the cluster has Ray {release_of(same)} and"
        ) in message


def autoscaling_configuration(path):
    """For Ray's own autoscaler, with its provider for tests, which adds up to four nodes on the same host."""
    kinds = {"ray.head.default": (0, 0), "more": (1, 4)}
    provider = dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True)
    configuration = {
        "cluster_name": "test",
        "provider": {"type": "fake_multinode", "head_node_id": FAKE_HEAD, "launch_multiple": True, **provider},
        "available_node_types": {
            name: {"resources": {"CPU": cpus}, "node_config": {}, "max_workers": most}
            for name, (cpus, most) in kinds.items()
        },
        "head_node_type": "ray.head.default",
        "max_workers": 4,
        "idle_timeout_minutes": 5,
        "auth": {},
        "file_mounts": {},
    }
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    configuration |= {name: [] for name in ("cluster_synced_files", *(f"{kind}_commands" for kind in commands))}
    path.write_text(json.dumps(configuration))
    return f"--autoscaling-config={path}"


FAKE_HEAD = "f" * 51 + "00000"
SECOND_GENERATION = {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD}
# One backend holds the first node, as another job would, while a second comes and goes.
SCALING = """
import contextlib, json, time, pathlib
from lpigd_dist.backends import open_backend
from lpigd_dist.errors import JobError
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.oracles.python import python_oracle
from lpigd_dist.workers import ray_capacity
from lpigd_dist.workers.protocol import RunSettings

oracle = python_oracle(lambda x, theta: 0.0, Signature("simulator", ("x",), ("y",), ("a",)))
opened = lambda **settings: contextlib.closing(open_backend(oracle, RunSettings(on=("ray",), **settings)))

def settled(backend, workers):
    import ray

    while len(backend.workers()) < workers:
        backend.wait(0.1)
    end = time.monotonic() + 8  # the autoscaler looks every second
    while time.monotonic() < end:
        backend.wait(0.1)
    return len(backend.workers()), sum(node["Alive"] for node in ray.nodes()) - 1

found = {}
with opened() as first:
    found["from zero"] = settled(first, 1)
    with opened() as second:
        found["beside another job"] = settled(second, 1)
    with opened(workers=2) as third:
        found["asked for two"] = settled(third, 2)
    ray_capacity.FORMING_SECONDS = 5
    try:
        opened(cpus=2)
    except JobError as error:
        found["too wide"] = "which no Ray node has" in str(error)
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("release", "generation"), [(LOWEST, 1), (NEWEST, 2)])
def test_an_autoscaler_starts_from_zero_and_grows_only_as_asked(release, generation, python_with, hosts, tmp_path):  # noqa: F811
    host, python = hosts[0], python_with(release)
    variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    variables |= {"RAY_enable_autoscaler_v2": str(generation - 1), **(SECOND_GENERATION if generation == 2 else {})}
    options = "--num-cpus=0", autoscaling_configuration(tmp_path / "cluster.yaml")
    environment = start_stock_head(host, python, tmp_path, *options, **variables)
    found = json.loads(host.run([python, "-c", SCALING], environment))
    # Each pair is the fit's workers and the nodes beside the head.
    assert found == {"from zero": [1, 1], "beside another job": [1, 2], "asked for two": [2, 3], "too wide": True}
