"""The chart and the Kubernetes recipes, as objects."""

import json

import yaml

from harness import ROOT, run

CHART = ROOT / "deploy/helm/gradwatch"
RECIPES = ROOT / "deploy/kubernetes"
RECIPE_NAMES = sorted(path.stem for path in RECIPES.iterdir())
TRAINING_RECIPES = [name for name in RECIPE_NAMES if name != "team-alerts"]

IMAGE = {"repository": "team/gradwatch"}
IN_A_FOLDER = {"archive": "/shared/gradwatch", "claim": "training"}
IN_S3 = {"archive": "s3://bucket/gradwatch", "s3Secret": "s3"}
VIEW = {"enabled": True, "image": IMAGE, "tokenSecret": "token"}
_GPU_NODES = {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}
POD_SETTINGS = {
    "env": [{"name": "NO_PROXY", "value": "127.0.0.1"}],
    "annotations": {"on": "workload"},
    "podAnnotations": {"on": "pod"},
    "service": {"annotations": {"on": "service"}},
    "priorityClassName": "telemetry",
    "nodeSelector": {"gpu": "true"},
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [_GPU_NODES]}
        }
    },
}
EVERYTHING = {
    "daemonSet": {
        "image": {**IMAGE, "tag": 7},
        "config": {"stall_after": "10m", "jobs": {"llama-*": {"silence": ["headroom"]}}},
        "alertmanagers": ["http://127.0.0.1:9093"],
        "webhookSecret": "hook",
        "tokenSecret": "token",
        "tlsSecret": "tls",
        "extraArgs": ["--linger=1s"],
        **IN_A_FOLDER,
        **POD_SETTINGS,
    },
    "view": {**VIEW, **IN_S3, **POD_SETTINGS, "pageUrl": "https://gradwatch.example"},
    "podMonitor": {"labels": {"release": "monitoring"}},
    "prometheusRule": {"docsUrl": "https://wiki.example/gradwatch/"},
}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
    """To Kubernetes, a bare = is a string."""


_Loader.add_constructor("tag:yaml.org,2002:value", _Loader.construct_yaml_str)


def load(text):
    """Through JSON, so that what YAML's anchors share can be changed in one place."""
    documents = filter(None, yaml.load_all(text, _Loader))
    return json.loads(json.dumps(list(documents), default=str))


def recipe(name):
    return load((RECIPES / f"{name}.yml").read_text())


def chart(values, *flags):
    command = ["helm", "template", "watch", CHART, "--values", "-", *flags]
    return load(run(*command, input=json.dumps(values)))


def job_of(name):
    """The recipe's Job, or the one that its JobSet has a template for."""
    last = recipe(name)[-1]
    if last["kind"] == "Job":
        return last
    (replicated,) = last["spec"]["replicatedJobs"]
    metadata = {"name": f"{last['metadata']['name']}-{replicated['name']}-0"}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, **replicated["template"]}


def pods_in(value):
    """A Pod for each pod template, at any depth."""
    if isinstance(value, list):
        return [pod for each in value for pod in pods_in(each)]
    if not isinstance(value, dict):
        return []
    if isinstance(value.get("spec"), dict) and "containers" in value["spec"]:
        metadata = {"generateName": "pod-", **value.get("metadata", {})}
        return [{"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": value["spec"]}]
    return pods_in(list(value.values()))


def containers_of(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
