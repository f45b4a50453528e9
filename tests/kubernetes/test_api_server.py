"""Applies deploy/kubernetes to a real API server and its controllers, started on loopback.

There is no node, so pods are admitted and counted but never run.
"""

import json
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from daemons import daemon, find_program, reserved_port
from harness import ROOT, TIMEOUT_S, wait_until

MANIFESTS = ROOT / "deploy/kubernetes"
APPLY = ["apply", "--validate=strict", "--warnings-as-errors", "--filename"]
CONTROLLERS = "deployment,replicaset,disruption,horizontalpodautoscaling,serviceaccount"


class Cluster:
    """Runs kubectl with a configuration that names the test's own server and nothing else."""

    def __init__(self, folder, port):
        self.program = find_program("kubectl")
        self.folder = folder
        self.config = folder / "kubeconfig"
        token = secrets.token_hex()
        (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps(config))

    def attempt(self, *words, text=""):
        own = [f"--kubeconfig={self.config}", f"--cache-dir={self.folder}/cache"]
        return subprocess.run(
            [self.program, *own, *words],
            input=text,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=False,
        )

    def run(self, *words):
        result = self.attempt(*words)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *words):
        return json.loads(self.run("get", *words, "--output=json"))


def etcd_flags(folder, port, peer_port):
    url, peer_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
    return [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]


def api_server_flags(folder, port, etcd_port):
    return [
        f"--etcd-servers=http://127.0.0.1:{etcd_port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=test",
        # The key that it makes for its own certificate saves making another.
        f"--service-account-key-file={folder}/apiserver.key",
        f"--service-account-signing-key-file={folder}/apiserver.key",
    ]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    api_server, manager, etcd = map(
        find_program, ["kube-apiserver", "kube-controller-manager", "etcd"]
    )
    with ExitStack() as stack:

        def start(name, *command, port=None):
            stack.enter_context(daemon(command, folder / f"{name}.log", port))

        port, etcd_port, peer_port = (stack.enter_context(reserved_port()) for _ in range(3))
        cluster = Cluster(folder, port)
        start("etcd", etcd, *etcd_flags(folder, etcd_port, peer_port), port=etcd_port)
        start("api", api_server, *api_server_flags(folder, port, etcd_port), port=port)
        wait_until(lambda: cluster.attempt("get", "--raw=/readyz").stdout == "ok", "the API server")
        flags = ["--secure-port=0", "--leader-elect=false", f"--controllers={CONTROLLERS}"]
        start("manager", manager, f"--kubeconfig={cluster.config}", *flags)

        wait_until(lambda: cluster.attempt("get", "namespace/default").stdout, "the namespace")
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.run("label", "namespace/default", *levels)
        print("\n" + cluster.run("version") + cluster.run(*APPLY, MANIFESTS))
        yield cluster


def test_the_autoscaler_makes_two_pods_and_the_budget_keeps_one(cluster):
    def evict(pod):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
        return cluster.attempt("create", f"--raw={path}", "--filename=-", text=json.dumps(body))

    def served_pods():
        labels = cluster.get("service/gannet")["spec"]["selector"].items()
        pods = cluster.get("pods", "--selector", ",".join(map("=".join, labels)))["items"]
        return [pod["metadata"]["name"] for pod in pods]

    wait_until(lambda: len(served_pods()) == 2, "two pods behind the Service")
    pods = served_pods()
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    for pod in pods:
        cluster.run("patch", "pod", pod, "--subresource=status", "--patch", json.dumps(ready))
    wait_until(lambda: cluster.get("pdb/gannet")["status"]["currentHealthy"] == 2, "the budget")
    assert evict(pods[0]).returncode == 0
    assert "disruption budget" in evict(pods[1]).stderr


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("startupProbe", "startUpProbe", "unknown field"),
        ("nvidia.com/gpu: 1", "nvidia.com/gpu: 0.5", "must be an integer"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "would violate PodSecurity"),
    ],
)
def test_a_mistake_would_be_refused(cluster, right, wrong, complaint):
    text = (MANIFESTS / "deployment.yaml").read_text().replace(right, wrong)
    result = cluster.attempt(*APPLY, "-", "--dry-run=server", text=text)
    assert result.returncode != 0
    assert complaint in result.stderr
