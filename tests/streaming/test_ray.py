"""A Parquet table on a Ray cluster of several hosts."""

import json
import subprocess
import sys

import pytest

from deploy.namespaces.hosts import await_ray_nodes, start_ray_head, start_ray_node
from tests.streaming.test_parquet import job  # noqa: F401
from tests.workers.test_ray_nodes import hosts, without  # noqa: F401

pytestmark = pytest.mark.slow

# The limits are lowered, and every pass that could go to the cluster does. Each part then says where it was read.
FIT = """
import json, os, sys
import lpigd_dist
from lpigd_dist.streaming import parquet, survey, table
from lpigd_dist.workers import ray_shards

parquet.FEWEST_ROWS, table.SHARD_ROWS, survey.RANDOM_ROWS, survey.FAMILY_SITES = 5000, 1500, 2000, 700
ray_shards.WORTH_SECONDS, ray_shards.TRIAL_SHARE = 1e-9, 1e12
places, spread = set(), ray_shards.RayShards.map

def noted(self, work, blocks):
    parts = spread(self, lambda block: (work(block), os.readlink("/proc/self/ns/net")), blocks)
    places.update(place for _, place in parts)
    return [part for part, _ in parts]

ray_shards.RayShards.map = noted
result = lpigd_dist.run(sys.argv[1], on=sys.argv[2], workers=3)
print(json.dumps([result.status, result.parameters, result.stderr_robust, result.fitted.sum(), sorted(places)]))
"""


def test_each_node_that_sees_the_files_reads_its_own_shards_and_the_answer_has_the_same_bits(hosts, job):  # noqa: F811
    head, *nodes, blind = hosts

    def fit(environment, on):
        command = [sys.executable, "-c", FIT, job, on]
        return json.loads(head.start(command, environment, stdout=subprocess.PIPE).communicate()[0].splitlines()[-1])

    *alone, _ = fit({}, "local")
    environment = start_ray_head(head, "--num-cpus=0")
    for host in nodes:
        start_ray_node(host, environment, "--num-cpus=1")
    start_ray_node(blind, environment, "--num-cpus=1", prefix=without(job.parent / "rows"))
    await_ray_nodes(head, environment, 4)
    *spread, places = fit(environment, "ray")
    assert spread == alone and alone[0] == "converged"
    assert set(places) == {host.run(["readlink", "/proc/self/ns/net"], {}).strip() for host in (head, *nodes)}
