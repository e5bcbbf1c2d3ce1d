"""A real API server and Job controller on loopback. Tests stand in for the kubelet."""

import contextlib
import json
import os
import secrets
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from harness import ROOT, needs, run
from harness.manifests import load

_PROGRAMS = ["kube-apiserver", "kube-controller-manager", "etcd", "openssl", "setpriv"]
needs_cluster = pytest.mark.skipif(
    *needs(*_PROGRAMS).args, reason=f"needs {_PROGRAMS}: run `make test-cluster`"
)
CRDS = Path(os.environ.get("KUBERNETES_CRDS") or ROOT / ".venv/kubernetes/crds")


class Refused(Exception):
    pass


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def patiently(condition, timeout=120):
    """Like `eventually`, but it asks less often, and a server that is not there yet is a no."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if value := condition():
                return value
        except (OSError, Refused) as error:
            value = error
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.25)


def _definitions():
    """The CRDs in CRDS by kind, from an operator's own files or from `kubectl get crd -o yaml`."""
    documents = [each for path in CRDS.glob("*.y*ml") for each in load(path.read_text())]
    return {
        each["spec"]["names"]["kind"]: each
        for document in documents
        for each in document.get("items", [document])
        if each["kind"] == "CustomResourceDefinition"
    }


def is_custom(manifest):
    return manifest["apiVersion"].startswith(("jobset.", "ray.io/", "monitoring.coreos.com/"))


def _collection(manifest, namespace):
    version, kind = manifest["apiVersion"], manifest["kind"].lower()
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{scope}/{kind}{'es' if kind.endswith('s') else 's'}"


class Cluster:
    def __init__(self, url, token, certificate):
        self.url, self.token, self.certificate = url, token, certificate
        self.definitions = _definitions()

    def ask(self, path, body=None, method=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(
                context=ssl.create_default_context(cafile=self.certificate)
            ),
        )
        try:
            with opener.open(request, timeout=60) as response:
                text = response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                raise Refused(error.read().decode()) from None
        return json.loads(text) if text.startswith("{") else text

    def create(self, manifest, namespace=None):
        return self.ask(_collection(manifest, namespace) + "?fieldValidation=Strict", manifest)

    def define(self, manifest):
        """Installs the CRD of this object's kind, or skips the test."""
        if not (definition := self.definitions.get(manifest["kind"])):
            pytest.skip(f"needs the CRD of {manifest['kind']} in {CRDS}: set KUBERNETES_CRDS")
        name = definition["metadata"]["name"]
        # A conversion webhook is the operator's, which does not run here.
        spec = {key: value for key, value in definition["spec"].items() if key != "conversion"}
        head = {key: definition[key] for key in ("apiVersion", "kind")}
        try:
            self.ask(f"{_collection(head, None)}/{name}")
        except Refused:
            self.create({**head, "metadata": {"name": name}, "spec": spec})
        patiently(lambda: self.ask(_collection(manifest, None)))

    def namespace(self, level):
        """The name of a new one that enforces this level of Pod Security."""
        labels = {"pod-security.kubernetes.io/enforce": level}
        metadata = {"generateName": "team-", "labels": labels}
        made = self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        name = made["metadata"]["name"]
        patiently(lambda: self.ask(f"/api/v1/namespaces/{name}/serviceaccounts/default"))
        return name


@contextlib.contextmanager
def _program(folder, name, *flags):
    """It is killed at the end, and also if this process is."""
    command = ["setpriv", "--pdeathsig=KILL", name, *flags]
    log = folder / f"{name}.log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield
        finally:
            if process.poll() is not None:
                print(log.read_text()[-4000:])
            process.kill()


@contextlib.contextmanager
def control_plane(folder):
    store, peer, api = free_ports(3)
    store, peer = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    token, key, certificate = secrets.token_hex(), folder / "tls.key", folder / "tls.crt"
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=cluster"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
    )
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    cluster = Cluster(f"https://127.0.0.1:{api}", token, certificate)
    server = {"server": cluster.url, "certificate-authority": str(certificate)}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    cluster.kubeconfig = folder / "kubeconfig"
    cluster.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    with (
        _program(
            folder,
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ),
        _program(
            folder,
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={api}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.0.0.0/24",
        ),
    ):
        patiently(lambda: cluster.ask("/readyz"))
        with _program(
            folder,
            "kube-controller-manager",
            f"--kubeconfig={cluster.kubeconfig}",
            "--controllers=job,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        ):
            yield cluster


class Job:
    """A Job in the cluster, whose pods end as a test says."""

    def __init__(self, cluster, namespace, manifest):
        self.cluster, self.pods_path = cluster, f"/api/v1/namespaces/{namespace}/pods"
        name = cluster.create(manifest, namespace)["metadata"]["name"]
        self.path, self.size = (
            f"{_collection(manifest, namespace)}/{name}",
            manifest["spec"]["parallelism"],
        )

    def status(self):
        return self.cluster.ask(self.path)["status"]

    def failure(self):
        """Why it has failed, if it has."""
        conditions = self.status().get("conditions", [])
        return next((each["reason"] for each in conditions if each["type"] == "Failed"), None)

    def pods(self):
        """Those that have not ended, by index."""
        pods = self.cluster.ask(self.pods_path)["items"]
        live = [pod for pod in pods if pod["status"]["phase"] != "Failed"]
        return sorted(live, key=lambda pod: pod["spec"]["hostname"])

    def all_pods(self):
        return patiently(lambda: len(pods := self.pods()) == self.size and pods)

    def evict(self, pod):
        metadata = {"name": pod["metadata"]["name"]}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}
        self.cluster.ask(f"{self.pods_path}/{metadata['name']}/eviction", eviction)

    def end(self, pod, code):
        """Writes what a kubelet would, when the pod's container has exited with `code`."""
        (container,) = pod["spec"]["containers"]
        ended = {"name": container["name"], "state": {"terminated": {"exitCode": code}}}
        status = {"status": {"phase": "Failed", "containerStatuses": [ended]}}
        self.cluster.ask(f"{self.pods_path}/{pod['metadata']['name']}/status", status, "PATCH")
