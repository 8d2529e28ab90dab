"""Asking a cluster's autoscaler for one node, and learning whether it is on its way."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

ANSWER_SECONDS = 10.0  # to start a process on a node and put one question to the head


def ray_options(request: Mapping[str, float]) -> dict[str, Any]:
    """A request as the options of a task or an actor."""
    custom = dict(request)
    return {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0), "resources": custom}


class Demand:
    """One empty task that needs a worker's resources. An autoscaler adds a node for it, which it then leaves free."""

    def __init__(self, request: Mapping[str, float]) -> None:
        import ray

        self._task = ray.remote(lambda: None).options(**ray_options(request or {"CPU": 1})).remote()

    def withdraw(self) -> None:
        import ray

        with contextlib.suppress(Exception):  # the task also goes with the connection
            ray.cancel(self._task)


def is_launching() -> bool | None:
    """Whether an autoscaler is starting a node, or None if that cannot be learnt."""
    import ray

    with contextlib.suppress(Exception):
        if not ray.util.client.ray.is_connected():
            return _is_launching()
        # Through ray://, only a task can ask the head.
        return ray.get(ray.remote(_is_launching).options(num_cpus=0).remote(), timeout=ANSWER_SECONDS)
    return None


def _is_launching() -> bool:
    """As `ray status` finds it, for both generations of the autoscaler. Ray has no public call for this."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.experimental.internal_kv import _internal_kv_get

    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report", {})
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    first = report.get("pending_launches") or report.get("pending_nodes")
    return bool(first or status.pending_launches or status.pending_nodes)
