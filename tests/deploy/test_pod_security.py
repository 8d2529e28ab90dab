"""Every pod of the manifests, put to a real Kubernetes API server in a namespace that enforces `restricted`."""

import copy
import json
import shutil
import subprocess

import pytest

from tests.deploy.test_files import CLUSTER, DEPLOYMENT, HEAD, RAY_JOB
from tests.workers.test_contract import until
from tests.workers.test_ray_nodes import hosts  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def post(hosts, tmp_path):  # noqa: F811
    """Sends an object to a new API server, and returns its answer."""
    if not all(map(shutil.which, ("kube-apiserver", "etcd", "curl", "openssl"))):
        pytest.skip("needs curl, openssl, and conda-forge's kubernetes-server and etcd")
    host, key, tokens = hosts[0], tmp_path / "key", tmp_path / "tokens"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True)
    tokens.write_text("for-this-test,admin,1,system:masters")
    host.start(["etcd", f"--data-dir={tmp_path}/etcd"], {})
    options = {
        "etcd-servers": "http://127.0.0.1:2379",
        "advertise-address": host.address,
        "cert-dir": tmp_path,
        "token-auth-file": tokens,
        "service-account-issuer": "test",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "disable-admission-plugins": "ServiceAccount",  # no controller runs, to make the default account
    }
    server = host.start(["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())], {})

    def send(path, body):
        curl = ["curl", "-s", "--noproxy", "*", "--cacert", tmp_path / "apiserver.crt", "--json", json.dumps(body)]
        curl += ["-H", "Authorization: Bearer for-this-test", f"https://{host.address}:6443/api/v1/{path}"]
        return json.loads(subprocess.run(host.command(curl), capture_output=True).stdout or "{}")

    yield send
    server.kill()


def test_a_restricted_namespace_admits_every_pod(post):
    namespace = {"metadata": {"name": "strict", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    until(lambda: post("namespaces", namespace).get("kind") == "Namespace")

    def refusal(spec):
        answer = post("namespaces/strict/pods?dryRun=All", {"metadata": {"name": "pod"}, "spec": spec})
        return None if answer["kind"] == "Pod" else answer["message"]

    # The operator adds the autoscaler to the head's pod.
    head = copy.deepcopy(CLUSTER["headGroupSpec"]["template"]["spec"])
    security = CLUSTER["autoscalerOptions"]["securityContext"]
    head["containers"].append({"name": "autoscaler", "image": HEAD["image"], "securityContext": security})
    templates = [group["template"] for group in (DEPLOYMENT["spec"], *CLUSTER["workerGroupSpecs"])]
    templates.append(RAY_JOB["spec"]["submitterPodTemplate"])
    assert [refusal(spec) for spec in (head, *(template["spec"] for template in templates))] == [None] * 4
    assert "violates PodSecurity" in refusal({"containers": [{"name": "default-submitter", "image": HEAD["image"]}]})
