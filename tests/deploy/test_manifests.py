"""The chart, the manifests and the other recipes, as far as they can be checked with no cluster."""

import json
import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.prometheus_operator import v1 as operator

import gradwatch
from harness import ROOT, monitoring, needs, run
from harness.daemon import BINARY, Daemon

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/gradwatch"
EVERYTHING = {
    "daemonSet": {
        "image": {"repository": "team/gradwatch", "tag": 7},
        "config": {"stall_after": "10m", "jobs": {"llama-*": {"silence": ["headroom"]}}},
        "alertmanagers": ["http://127.0.0.1:9093"],
        "webhookSecret": "hook",
        "tokenSecret": "token",
        "tlsSecret": "tls",
        "extraArgs": ["--linger=1s"],
        "nodeSelector": {"gpu": "true"},
    },
    "podMonitor": {"labels": {"release": "monitoring"}},
    "prometheusRule": {"docsUrl": "https://wiki.example/gradwatch/"},
}


def validate(manifest, versions=("1.29", "1.37")):
    if manifest["apiVersion"] == "monitoring.coreos.com/v1":
        parsed = getattr(operator, manifest["kind"]).model_validate(manifest)
        # The models drop the keys that they do not know.
        assert parsed.model_dump(by_alias=True, exclude_unset=True)["spec"] == manifest["spec"]
    else:
        for version in versions:
            kubernetes_validate.validate(manifest, version, strict=True)


def render(folder, values):
    (folder / "values.json").write_text(json.dumps(values))
    run("helm", "lint", "--strict", CHART, "--values", folder / "values.json")
    text = run("helm", "template", "watch", CHART, "--values", folder / "values.json")
    manifests = list(filter(None, yaml.safe_load_all(text)))
    for manifest in manifests:
        validate(manifest)
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}


def assert_flags_exist(words, command="serve"):
    known = re.findall(r"--[a-z-]+", run(BINARY, command, "--help"))
    flags = [word.split("=")[0] for word in words if word.startswith("--")]
    assert flags and set(flags) <= set(known)


@needs("helm", "promtool")
@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_is_valid_and_carries_the_shipped_rules_and_dashboards(folder, values):
    made = render(folder, values)
    pod = made["DaemonSet", "watch-gradwatch"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert_flags_exist(container["args"])
    assert ("--metrics-only" in container["args"]) == (not values)
    monitor = made["PodMonitor", "watch-gradwatch"]["spec"]
    assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert monitor["podMetricsEndpoints"][0]["port"] == container["ports"][0]["name"]

    boards = {path.name: path.read_text() for path in (DEPLOY / "grafana/dashboards").iterdir()}
    assert made["ConfigMap", "watch-gradwatch-dashboards"]["data"] == boards
    rules = yaml.safe_dump(made["PrometheusRule", "watch-gradwatch"]["spec"])
    assert ("https://wiki.example/gradwatch/runbook.md#stall" in rules) == bool(values)
    (folder / "rules.yml").write_text(rules.replace("https://wiki.example/gradwatch", "docs"))
    for name in ("alerts", "recording"):
        test = (monitoring.SHIPPED / f"{name}_test.yml").read_text()
        (folder / "test.yml").write_text(test.replace(f"- {name}.yml", "- rules.yml"))
        run("promtool", "test", "rules", folder / "test.yml")

    config = made["ConfigMap", "watch-gradwatch-config"]["data"]["gradwatch.yml"]
    (folder / "config.yml").write_text(config)
    with Daemon(folder, "--config", folder / "config.yml") as daemon:
        assert daemon.get("/-/ready") == "ready\n"


@needs("helm")
def test_the_chart_serves_sidecars_without_a_daemon_set(folder):
    made = render(folder, {"daemonSet": {"enabled": False}})
    assert sorted(kind for kind, _ in made) == ["ConfigMap", "PodMonitor", "PrometheusRule"]
    selector = made["PodMonitor", "watch-gradwatch-sidecars"]["spec"]["selector"]
    assert selector["matchLabels"] == sidecar_job()["spec"]["template"]["metadata"]["labels"]


@needs("helm")
@pytest.mark.parametrize("size, time", [("1.5GiB", "1 hour"), ("2Gi", "1d12h"), (3 << 30, 90)])
def test_the_daemon_takes_the_units_that_the_chart_takes(folder, size, time):
    made = render(folder, {"daemonSet": {"maxSize": size, "config": {"stall_after": time}}})
    (container,) = made["DaemonSet", "watch-gradwatch"]["spec"]["template"]["spec"]["containers"]
    (flag,) = (word for word in container["args"] if word.startswith("--max-size"))
    config = folder / "config.yml"
    config.write_text(made["ConfigMap", "watch-gradwatch-config"]["data"]["gradwatch.yml"])
    with Daemon(folder, flag, "--config", config) as daemon:
        assert daemon.metric("store_max_bytes") == {"1.5GiB": 3 << 29, "2Gi": 2 << 30}.get(
            size, size
        )


@needs("helm")
@pytest.mark.parametrize(
    "value",
    [
        "daemonSet.maxSize=2gigs",
        "daemonSet.maxSize=2",
        "daemonSet.config.stall_after=1fortnight",
        "daemonSet.config.jobs.llama.stall_after=1:30",
        "podMonitor.interval=1min",
        "podMonitor.interval=15",
    ],
)
def test_the_chart_refuses_a_unit_that_is_not_understood(value):
    command = ["helm", "template", CHART, "--set", value]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0 and re.search(r"(\w+)=", value)[1] in done.stderr


def sidecar_job():
    service, job = yaml.safe_load_all((DEPLOY / "kubernetes/sidecar-job.yml").read_text())
    validate(service)
    validate(job)
    return job


def test_the_sidecar_has_no_probe_that_training_waits_for():
    job = sidecar_job()
    pod = job["spec"]["template"]["spec"]
    (sidecar,) = pod["initContainers"]
    assert sidecar["restartPolicy"] == "Always"
    assert not {"startupProbe", "readinessProbe", "lifecycle"} & set(sidecar)
    assert_flags_exist(sidecar["command"])

    sidecar["livenesProbe"] = sidecar.pop("livenessProbe")
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(job)


def test_the_stopping_job_fails_at_once_on_the_stop_status():
    job = yaml.safe_load((DEPLOY / "kubernetes/stopping-job.yml").read_text())
    validate(job)
    assert_flags_exist(job["spec"]["template"]["spec"]["containers"][0]["command"], "run")
    (status,) = job["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
    assert f"exit with then [{status}]" in run(BINARY, "run", "--help")


@needs("systemd-analyze")
def test_the_systemd_unit_is_valid_and_hardened(folder):
    text = (DEPLOY / "systemd/gradwatch.service").read_text()
    assert_flags_exist(re.search(r"ExecStart=(.+\\\n.+)", text)[1].split())
    unit = folder / "gradwatch.service"
    unit.write_text(text.replace("/usr/local/bin/gradwatch", BINARY))
    run("systemd-analyze", "verify", "--recursive-errors=no", unit)
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


@needs("dpkg-query", "readelf")
def test_the_image_has_every_library_that_the_daemon_links():
    text = (DEPLOY / "Dockerfile").read_text()
    assert_flags_exist(json.loads(re.search(r"^CMD (.+)", text, re.MULTILINE)[1]))
    if "bookworm" not in Path("/etc/os-release").read_text():
        pytest.skip("the image's packages are Debian 12's")
    packages = set(re.findall(r" (lib[\w.+-]+)", text)) | {"libc6", "libstdc++6", "libgcc-s1"}
    depends = run("dpkg-query", "--show", "--showformat=${Depends},", *packages)
    files = run("dpkg-query", "--listfiles", *packages, *re.findall(r"\blib[\w.+-]+", depends))
    needed = re.findall(r"NEEDED.+\[(.+)\]", run("readelf", "--dynamic", BINARY))
    assert needed and [name for name in needed if f"/{name}\n" not in files] == []


def test_the_compose_files_parts_fit_together():
    services = yaml.safe_load((DEPLOY / "compose.yml").read_text())["services"]
    assert_flags_exist(services["gradwatch"]["command"])
    mounts = dict(v.split(":")[1::-1] for each in services.values() for v in each["volumes"])
    assert all((DEPLOY / source).is_dir() for source in mounts.values() if source[0] == ".")
    (provider,) = yaml.safe_load(
        (DEPLOY / "grafana/provisioning/dashboards/gradwatch.yml").read_text()
    )["providers"]
    assert mounts[provider["options"]["path"]] == "./grafana/dashboards"


def test_every_file_has_the_same_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    tags = re.findall(
        r"gradwatch:(\d\S+)",
        "".join((DEPLOY / name).read_text() for name in ("Dockerfile", "compose.yml")),
    )
    assert {chart["version"], chart["appVersion"], *tags} == {gradwatch.__version__}
