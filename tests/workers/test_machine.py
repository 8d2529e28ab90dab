import os

import pytest

from lpigd_dist.errors import JobError
from lpigd_dist.workers import machine


@pytest.fixture(autouse=True)
def sixteen_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        (
            "2:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("1:cpu:/\n3:cpuset:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_cgroup_quota_limits_the_cpus(tmp_path, membership, files, expected):
    for name, text in ({"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.available_cpus(tmp_path) == expected


def test_a_slurm_allocation_limits_the_cpus(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "12")
    assert machine.available_cpus(tmp_path) == 12
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert machine.available_cpus(tmp_path) == 6


def test_workers_are_the_cpus_divided_by_those_of_a_call(monkeypatch):
    monkeypatch.setattr(machine, "available_cpus", lambda: 7)
    assert [machine.workers_that_fit(cpus) for cpus in (0.5, 1, 2, 7)] == [14, 7, 3, 1]
    with pytest.raises(JobError, match="cpus = 8 for each call, but this process may use 7"):
        machine.workers_that_fit(8)


def test_gpus_are_shared_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,7")
    assert machine.gpu_shares(1) == ["3", "4", "7"]
    assert machine.gpu_shares(2) == ["3,4"]
    assert machine.gpu_shares(0.5) == ["3", "4", "7"] * 2
    with pytest.raises(JobError, match="gpus = 4 for each call, but this machine shows 3"):
        machine.gpu_shares(4)
