import pytest

from lpigd_dist.errors import JobError
from lpigd_dist.workers.machine import available_cpus
from lpigd_dist.workers.protocol import RunSettings
from lpigd_dist.workers.ray_capacity import private_cpus, request_of, room

NODES = [{"CPU": 0}, {"CPU": 7, "GPU": 2, "licence": 0.3}, {"CPU": 5}]


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        (RunSettings(), 12),
        (RunSettings(cpus=0), 12),
        (RunSettings(cpus=4), 2),
        (RunSettings(cpus=8), 0),
        (RunSettings(gpus=0.5), 4),
        (RunSettings(gpus=0.4), 4),  # two on each device; what is left of both makes no fifth
        (RunSettings(gpus=0.6), 2),
        (RunSettings(gpus=1.5), 1),
        (RunSettings(resources={"licence": 0.1}), 3),
    ],
)
def test_room_is_counted_node_by_node(settings, workers):
    assert room(request_of(settings), NODES) == workers


def test_a_private_ray_has_the_allocation_or_room_for_the_workers_asked_for(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert private_cpus(RunSettings()) == 1
    assert private_cpus(RunSettings(workers=33, cpus=0.5)) == 17


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (RunSettings(workers=1, cpus=available_cpus() + 1), f"The nodes have CPU = {available_cpus()}"),
        (RunSettings(resources={"licence": 1}), "licence = 1, which no Ray node has"),
        (RunSettings(resources={"GPU": 1}), "Use `cpus` and `gpus`"),
        (RunSettings(gpus=1), "this machine shows 0"),
    ],
)
def test_what_a_private_ray_cannot_place_is_refused_before_it_starts(settings, cause, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(JobError, match=cause):
        private_cpus(settings)
