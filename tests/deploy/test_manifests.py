"""The chart, the manifests and the other recipes, as far as they can be checked with no cluster."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.prometheus_operator import v1, v1alpha1
from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

import gradwatch
from harness import ROOT, monitoring, needs, run
from harness.daemon import BINARY, Daemon
from harness.kubernetes import free_ports, patiently
from harness.manifests import (
    CHART,
    EVERYTHING,
    IMAGE,
    IN_A_FOLDER,
    IN_S3,
    POD_SETTINGS,
    RECIPE_NAMES,
    TRAINING_RECIPES,
    VIEW,
    chart,
    containers_of,
    job_of,
    pods_in,
    recipe,
)

DEPLOY = ROOT / "deploy"
OPERATOR = {"monitoring.coreos.com/v1": v1, "monitoring.coreos.com/v1alpha1": v1alpha1}


def validate(manifest, versions=("1.29", "1.37")):
    # The models drop the keys that they do not know.
    if models := OPERATOR.get(manifest["apiVersion"]):
        parsed = getattr(models, manifest["kind"]).model_validate(manifest)
        assert parsed.model_dump(by_alias=True, exclude_unset=True)["spec"] == manifest["spec"]
    elif manifest["kind"] == "JobSet":
        (template,) = (each["template"] for each in manifest["spec"]["replicatedJobs"])
        validate({"apiVersion": "batch/v1", "kind": "Job", **template})
        outer = json.loads(json.dumps(manifest))
        outer["spec"]["replicatedJobs"][0]["template"] = {}
        assert JobsetV1alpha2JobSet.from_dict(outer).to_dict() == outer
    elif manifest["kind"] == "RayJob":  # The rest needs its CRD: see test_kubernetes.py.
        for pod in pods_in(manifest):
            validate(pod)
    else:
        for version in versions:
            kubernetes_validate.validate(manifest, version, strict=True)


def render(folder, values):
    (folder / "values.json").write_text(json.dumps(values))
    run("helm", "lint", "--strict", CHART, "--values", folder / "values.json")
    manifests = chart(values)
    for manifest in manifests:
        validate(manifest)
    return {(each["kind"], each["metadata"]["name"]): each for each in manifests}


def assert_flags_exist(words, command="serve"):
    usage = run(BINARY, command, "--help")
    assert f"Usage: gradwatch {command}" in usage
    known = re.findall(r"--[a-z-]+", usage)
    flags = [word.split("=")[0] for word in words if word.startswith("--")]
    assert flags and set(flags) <= set(known)


@needs("helm", "promtool")
@pytest.mark.parametrize(
    "values", [{"daemonSet": {"image": IMAGE}}, EVERYTHING], ids=["plain", "everything"]
)
def test_the_chart_is_valid_and_carries_the_shipped_rules_and_dashboards(folder, values):
    made = render(folder, values)
    pod = made["DaemonSet", "watch-gradwatch"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert ("--metrics-only" in container["args"]) == (values is not EVERYTHING)
    monitor = made["PodMonitor", "watch-gradwatch"]["spec"]
    assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert monitor["podMetricsEndpoints"][0]["port"] == container["ports"][0]["name"]

    boards = {path.name: path.read_text() for path in (DEPLOY / "grafana/dashboards").iterdir()}
    assert made["ConfigMap", "watch-gradwatch-dashboards"]["data"] == boards
    rules = yaml.safe_dump(made["PrometheusRule", "watch-gradwatch"]["spec"])
    links = re.findall(r"runbook_url: ['\"]?(\S+)", rules)
    docs = "https://wiki.example/gradwatch/" if values is EVERYTHING else "docs/"
    assert links and [link for link in links if not link.startswith(docs)] == []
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
@pytest.mark.parametrize("daemon_set", [{}, {"enabled": False, "image": IMAGE}])
def test_the_chart_serves_the_recipes_without_a_daemon_set(folder, daemon_set):
    made = render(folder, {"daemonSet": daemon_set})
    assert sorted(kind for kind, _ in made) == ["ConfigMap", "PodMonitor", "PrometheusRule"]
    monitor = made["PodMonitor", "watch-gradwatch-sidecars"]["spec"]
    for name in TRAINING_RECIPES:
        pod = pods_in(recipe(name))[-1]
        assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
        (port,) = (port for each in containers_of(pod) for port in each.get("ports", []))
        assert port["name"] == monitor["podMetricsEndpoints"][0]["port"]


@needs("helm")
@pytest.mark.parametrize("archive", [IN_A_FOLDER, IN_S3], ids=["folder", "s3"])
def test_the_charts_settings_reach_both_workloads(folder, archive):
    settings = {"image": IMAGE, **POD_SETTINGS, **archive}
    made = render(folder, {"daemonSet": settings, "view": {**VIEW, **settings}})
    every_pod = pods_in(list(made.values()))
    for kind, name in [("DaemonSet", "watch-gradwatch"), ("Deployment", "watch-gradwatch-view")]:
        (pod,), service = pods_in(made[kind, name]), made["Service", name]
        marks = [each["metadata"]["annotations"]["on"] for each in (made[kind, name], pod, service)]
        assert marks == ["workload", "pod", "service"]
        for key in ("priorityClassName", "affinity", "nodeSelector"):
            assert pod["spec"][key] == settings[key]
        selector = service["spec"]["selector"].items()
        assert [each for each in every_pod if selector <= each["metadata"]["labels"].items()] == [
            pod
        ]

        (container,) = pod["spec"]["containers"]
        assert service["spec"]["ports"][0]["targetPort"] == container["ports"][0]["name"]
        assert container["env"] == settings["env"]
        assert f"--archive={archive['archive']}" in container["args"]
        if archive is IN_S3:
            assert container["envFrom"] == [{"secretRef": {"name": archive["s3Secret"]}}]
        else:
            assert claim_at(pod, container, archive["archive"]) == archive["claim"]


def claim_at(pod, container, path):
    (name,) = (
        m["name"] for m in container["volumeMounts"] if path.startswith(m["mountPath"] + "/")
    )
    (volume,) = (each for each in pod["spec"]["volumes"] if each["name"] == name)
    return volume["persistentVolumeClaim"]["claimName"]


@needs("helm")
@pytest.mark.parametrize(
    "values", [{"daemonSet": {"image": IMAGE}}, EVERYTHING], ids=["plain", "everything"]
)
def test_the_charts_flags_exist(values):
    for pod in pods_in(chart(values)):
        command, *flags = pod["spec"]["containers"][0]["args"]
        assert_flags_exist(flags, command)


@needs("helm")
@pytest.mark.parametrize("size, time", [("1.5GiB", "1 hour"), ("2Gi", "1d12h"), (3 << 30, 90)])
def test_the_daemon_takes_the_units_that_the_chart_takes(folder, size, time):
    settings = {"image": IMAGE, "maxSize": size, "config": {"stall_after": time}}
    made = render(folder, {"daemonSet": settings})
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
        "daemonset=x",
        "daemonSet.maxsize=2GiB",
        "daemonSet.image.repo=x",
        "daemonSet.archive=gs://bucket",
        "daemonSet.config.stall=1m",
        "daemonSet.config.jobs.llama.stall=1m",
        "daemonSet.resources.limit=x",
        "view.token=x",
        "view.service.port=80",
        "view.runAsUser=0",
        "podMonitor.label=x",
        "prometheusRule.docsURL=x",
        "dashboards.enable=true",
    ],
)
def test_the_chart_refuses_a_key_or_a_value_that_is_not_understood(value):
    command = ["helm", "template", CHART, "--set", value]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0 and re.search(r"(\w+)=", value)[1] in done.stderr


@needs("helm")
@pytest.mark.parametrize(
    "change, named",
    [
        ({"tokenSecret": ""}, "view.tokenSecret"),
        ({"image": {}}, "view.image.repository"),
        ({"archive": ""}, "view.archive"),
        ({"claim": ""}, "view.claim"),
        ({"archive": "/shared-not/gradwatch"}, "view.mountPath"),
        ({"archive": "s3://bucket"}, "view.s3Secret"),
    ],
)
def test_the_chart_refuses_a_page_with_no_token_or_no_way_to_its_archive(change, named):
    with pytest.raises(AssertionError, match=named):
        chart({"view": {**VIEW, **IN_A_FOLDER, **change}})


def test_the_chart_knows_the_daemons_settings():
    keys = re.findall(r"^(?:# )?([a-z_]+): ", (DEPLOY / "gradwatch.yml").read_text(), re.MULTILINE)
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert sorted(schema["definitions"]["setting"]["enum"]) == sorted(keys)


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_a_recipe_fits_its_schema_and_a_misspelt_one_does_not(name):
    for manifest in recipe(name):
        validate(manifest)
    (pods_in(manifest)[0] if name == "rayjob" else manifest)["spec"]["misspelt"] = 1
    with pytest.raises((AssertionError, kubernetes_validate.ValidationError)):
        validate(manifest)


def commands_in(name):
    """Each gradwatch command of a recipe, as (pod, container, subcommand, flags)."""
    manifests = recipe(name)
    found = [
        (pod, each, each.get("command", []))
        for pod in pods_in(manifests)
        for each in containers_of(pod)
    ]
    if entrypoint := manifests[-1]["spec"].get("entrypoint"):
        (head,) = pods_in(manifests[-1]["spec"]["rayClusterSpec"]["headGroupSpec"])
        found.append((head, head["spec"]["containers"][0], shlex.split(entrypoint)))
    return [
        (pod, container, words[1], words[2 : [*words, "--"].index("--")])
        for pod, container, words in found
        if words[:1] == ["gradwatch"]
    ]


@pytest.mark.parametrize("name", TRAINING_RECIPES)
def test_a_recipes_flags_exist(name):
    commands = commands_in(name)
    assert commands
    for _, _, command, flags in commands:
        assert_flags_exist(flags, command)


@pytest.mark.parametrize("name", TRAINING_RECIPES)
def test_a_recipe_resumes_from_the_archive_that_its_pods_share(name):
    archives, commands = set(), commands_in(name)
    for pod, container, _, flags in commands:
        (path,) = (flag.split("=")[1] for flag in flags if flag.startswith("--archive="))
        archives.add((claim_at(pod, container, path), path))
        (owner,) = (each for each in container["env"] if each["name"] == "GRADWATCH_OWNER")
        assert owner["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.namespace"
    assert len(archives) == 1 and any("--resume" in flags for *_, flags in commands)


def test_the_sidecar_has_no_probe_that_training_waits_for():
    (sidecar,) = pods_in(recipe("rayjob"))[-1]["spec"]["initContainers"]
    assert sidecar["restartPolicy"] == "Always"
    assert not {"startupProbe", "readinessProbe", "lifecycle"} & set(sidecar)


@pytest.mark.parametrize("name", ["indexed-job", "jobset"])
def test_a_job_fails_at_once_on_the_stop_status(name):
    (status,) = job_of(name)["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
    assert f"after such a stop [{status}]" in run(BINARY, "run", "--help")


def test_a_new_pod_of_the_indexed_job_waits_for_the_others():
    (wait,) = pods_in(recipe("indexed-job"))[0]["spec"]["initContainers"]
    program, *words = wait["command"]
    assert program == "torchrun"
    (port,) = free_ports(1)
    line = re.sub(r"(master-addr=)\S+", r"\g<1>127.0.0.1", " ".join(words))
    line = re.sub(r"(master-port=)\S+", rf"\g<1>{port}", line)

    with contextlib.ExitStack() as stack:

        def start(index):
            flags = line.replace("$(JOB_COMPLETION_INDEX)", str(index)).split()
            command = [sys.executable, "-m", "torch.distributed.run", *flags]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            return process

        first = start(0)
        patiently(lambda: socket.create_connection(("127.0.0.1", port))).close()
        with pytest.raises(subprocess.TimeoutExpired):
            first.wait(5)
        assert [start(1).wait(120), first.wait(120)] == [0, 0]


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
