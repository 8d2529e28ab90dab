"""The CPUs and GPUs that this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from lpigd_dist.errors import JobError


def available_cpus(root: Path = Path("/")) -> int:
    """The least of the affinity mask, the SLURM allocation and the cgroup quotas. `root` holds /proc and /sys."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if allotted := os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE"):
        limits.append(int(allotted))
    return min([*limits, *map(math.ceil, _quotas(root))])


def workers_that_fit(cpus: float) -> int:
    """How many calls of this many CPUs each can run at once."""
    available = available_cpus()
    if cpus > available:
        raise JobError(f"cpus = {cpus:g} for each call, but this process may use {available}. Lower `cpus`.")
    return int(available / (cpus or 1))


def _quotas(root: Path) -> Iterator[float]:
    """CPU quotas of this process's cgroups and their ancestors, in either version of cgroups."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError):  # a container sees only some levels
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def visible_gpus() -> list[str]:
    """Devices as CUDA_VISIBLE_DEVICES names them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return [device for device in listed.replace(" ", "").split(",") if device not in ("", "-1", "NoDevFiles")]


def gpu_shares(gpus: float) -> list[str]:
    """CUDA_VISIBLE_DEVICES for each worker that fits, when a call needs this many GPUs or this part of one."""
    devices = visible_gpus()
    if gpus < 1:
        shares = devices * int(1 / gpus)
    else:
        each = math.ceil(gpus)
        shares = [",".join(devices[first : first + each]) for first in range(0, len(devices) - each + 1, each)]
    if not shares:
        raise JobError(
            f"gpus = {gpus:g} for each call, but this machine shows {len(devices)}. "
            "Lower `gpus`, or list the devices in CUDA_VISIBLE_DEVICES."
        )
    return shares
