"""fit.sbatch on a real SLURM, with its own munge, in network namespaces."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.workers.test_contract import until
from tests.workers.test_ray_nodes import JOB, answer, hosts, job, marks, start_fit  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SCRIPT = Path(__file__).parents[2] / "deploy" / "slurm" / "fit.sbatch"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={hostname}(10.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
NodeName=node1 NodeAddr=10.0.0.1 CPUs=2
NodeName=node2 NodeAddr=10.0.0.2 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# In the first two runs of the job, the oracle answers ten calls in each worker and then hangs.
STALLING = """
import os
answer, calls = simulate, []

def simulate(x, theta):
    restart = int(os.environ.get("SLURM_RESTART_COUNT", 0)) if "SLURM_JOB_ID" in os.environ else None
    calls.append(x)
    if restart in (0, 1) and len(calls) > 10:
        (MARKS / f"run-{restart}").touch()
        time.sleep(1000)
    return answer(x, theta)
"""


@pytest.fixture
def slurm(hosts):  # noqa: F811
    """Runs a SLURM command, and returns its output."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("needs slurm-wlm and munge")
    controller = hosts[0]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:  # short enough for sockets
        folder = Path(name)
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(folder=folder, hostname=socket.gethostname().split(".")[0])
        )
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}

        def run(*command):
            return controller.run(command, environment).strip()

        for host in hosts:
            stack.callback(host.kill)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        controller.start(["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files], {})
        until((folder / "munge.socket").exists)
        controller.start(["slurmctld", "-D"], environment, stderr=subprocess.DEVNULL)
        for number, host in enumerate(hosts[:2], 1):
            host.start(["slurmd", "-D", "-N", f"node{number}"], environment, stderr=subprocess.DEVNULL)
        until(lambda: run("sinfo", "--noheader", "--format=%t %D") == "idle 2")
        yield run


def submit(slurm, folder, *options, text=JOB, of_fit=()):
    (folder / "job.toml").write_text(text)
    sbatch = ["sbatch", "--parsable", f"--chdir={folder.parent}", "--output=log", "--cpus-per-task=1", *options]
    return slurm(*sbatch, SCRIPT, folder / "job.toml", "--out", "out", "--fresh", *of_fit)


def finish(slurm, number, folder):
    until(lambda: not slurm("squeue", "--noheader"))
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", number), (folder.parent / "log").read_text()
    return json.loads((folder.parent / "out" / "result.json").read_text())


def processes(machines):
    found = []
    for pid in (pid for host in machines for pid in host.pids()):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            found.append((process.name(), process.cmdline(), process.environ()))
    return found


def raylet(machines):
    [(command, environment)] = [(line, variables) for name, line, variables in processes(machines) if name == "raylet"]
    return " ".join(command), environment["RAY_AUTH_TOKEN"]


def only_daemons(machines):
    return all(name.startswith(("slurm", "munged")) for name, _, _ in processes(machines))


def test_a_fit_resumes_after_a_requeue_and_after_the_time_limit(slurm, hosts, job, marks):  # noqa: F811
    undisturbed = answer(start_fit(hosts[0], {}, job, "local", "--workers", "1"))
    (job / "model.py").write_text((job / "model.py").read_text() + STALLING)
    number = submit(slurm, job, "--nodes=1", "--nodelist=node1", "--time=3")

    until((marks / "run-0").exists)
    command, first_token = raylet(hosts)
    assert "CPU,1," in command  # the allocation's, of the node's two
    assert first_token not in command
    slurm("scontrol", "requeue", number)

    until((marks / "run-1").exists)
    assert raylet(hosts)[1] != first_token
    until(lambda: "The time limit is near" in (job.parent / "log").read_text())

    result = finish(slurm, number, job)
    assert "Restarts=2" in slurm("scontrol", "show", "job", number)
    assert (result["parameters"], result["stderr"]) == undisturbed
    assert result["replayed_calls"] >= 10
    until(lambda: only_daemons(hosts))


def test_a_fit_uses_every_node_of_the_allocation(slurm, hosts, job, marks):  # noqa: F811
    undisturbed = answer(start_fit(hosts[2], {}, job, "local", "--workers", "2"))
    (marks / "stall").write_text(f"{hosts[0].address} {hosts[1].address}")
    number = submit(slurm, job, "--nodes=2")
    until(lambda: len(list(marks.glob("stalled-*"))) == 2)
    (marks / "stall").write_text("")
    result = finish(slurm, number, job)
    assert (result["parameters"], result["stderr"]) == undisturbed
    until(lambda: only_daemons(hosts))


# Each rank notes the host that it is on, and the cores that it may use. The first solves.
SOLVER = """#!/bin/sh
echo "$(readlink /proc/self/ns/net) $1 $(nproc)" >> {marks}/ranks
if [ "${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}" = 0 ]; then awk "BEGIN {{ printf \\"%.17g\\", $2 * $3 }}"; fi
"""
MPI_JOB = """
data = { file = "data.csv", inputs = ["t"], outputs = ["y"] }
oracle = { command = ["sh", "launch.sh", "{{t}}", "{{slope}}"], files = ["launch.sh", "solver.sh"] }
parameters = { slope = 1.0 }
method = { nodes = "all" }
run = { cpus = 2 }
"""
# The first call on each node waits for the other's, so that both nodes take part.
LAUNCH = """
here=$(readlink /proc/self/ns/net)
touch "{marks}/$here"
while [ "$(ls {marks} | grep -c net)" -lt 2 ]; do sleep 0.1; done
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
exec env -u OMP_NUM_THREADS mpirun -np 2 sh solver.sh "$here" "$@"
"""


def test_a_solvers_mpirun_starts_its_ranks_unbound_on_the_calls_own_node(slurm, job, marks):  # noqa: F811
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    (job / "solver.sh").write_text(SOLVER.format(marks=marks))
    (job / "launch.sh").write_text(LAUNCH.format(marks=marks))
    (job / "data.csv").write_text("t,y\n1,2.1\n2,3.9\n3,6.1\n")
    number = submit(slurm, job, "--nodes=2", "--cpus-per-task=2", text=MPI_JOB)
    result = finish(slurm, number, job)
    assert result["parameters"]["slope"] == pytest.approx(28.2 / 14, abs=0.1 * result["stderr"]["slope"])
    ranks = [line.split() for line in (marks / "ranks").read_text().splitlines()]
    assert len({caller for _, caller, _ in ranks}) == 2
    assert all(host == caller and int(cores) == len(os.sched_getaffinity(0)) for host, caller, cores in ranks)


def test_a_solvers_mpirun_finds_its_slots_on_local_workers_too(slurm, job, marks):  # noqa: F811
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    (job / "solver.sh").write_text(SOLVER.format(marks=marks))
    (job / "launch.sh").write_text(LAUNCH.format(marks=marks).replace("-lt 2", "-lt 1"))
    (job / "data.csv").write_text("t,y\n1,2.1\n2,3.9\n3,6.1\n")
    number = submit(slurm, job, "--nodes=1", "--cpus-per-task=2", text=MPI_JOB, of_fit=("--on", "local"))
    result = finish(slurm, number, job)
    assert result["parameters"]["slope"] == pytest.approx(28.2 / 14, abs=0.1 * result["stderr"]["slope"])
    assert len((marks / "ranks").read_text().splitlines()) == 2 * result["oracle_calls"]
