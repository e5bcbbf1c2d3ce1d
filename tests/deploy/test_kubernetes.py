"""The chart and the recipes against a real API server and Job controller."""

import re
import time

import pytest

from harness import needs, run
from harness.kubernetes import Job, Refused, control_plane, is_custom, needs_cluster, patiently
from harness.manifests import (
    CHART,
    EVERYTHING,
    IN_A_FOLDER,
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

pytestmark = [pytest.mark.cluster, needs_cluster]
STOPPED = 93


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        head = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
        cluster.create(
            {**head, "metadata": {"name": POD_SETTINGS["priorityClassName"]}, "value": 1}
        )
        yield cluster


@pytest.fixture
def restricted(cluster):
    return cluster.namespace("restricted")


def admit(cluster, namespace, manifests):
    """Creates the built-in kinds, and all templates' pods, since Pod Security refuses only pods."""
    pods = pods_in(manifests)
    for manifest in [each for each in manifests if not is_custom(each)] + pods:
        cluster.create(manifest, namespace)
    return len(pods)


@pytest.mark.parametrize("name", TRAINING_RECIPES)
def test_a_recipes_pods_are_admitted_under_restricted(cluster, restricted, name):
    assert admit(cluster, restricted, recipe(name)) == (3 if name == "rayjob" else 1)


def test_a_host_path_or_an_unknown_field_is_refused(cluster, restricted):
    (pod,) = pods_in(recipe("indexed-job"))
    pod["spec"]["volumes"].append({"name": "host", "hostPath": {"path": "/run/gradwatch"}})
    with pytest.raises(Refused, match=r"violates PodSecurity.*hostPath"):
        cluster.create(pod, restricted)
    cluster.create(pod, cluster.namespace("privileged"))

    job = job_of("indexed-job")
    job["spec"]["podFailurePolicies"] = job["spec"].pop("podFailurePolicy")
    with pytest.raises(Refused, match=r"unknown field.*podFailurePolicies"):
        cluster.create(job, restricted)


@pytest.mark.parametrize("name", [name for name in RECIPE_NAMES if is_custom(recipe(name)[0])])
def test_the_operators_crd_takes_the_recipe_and_no_unknown_field(cluster, restricted, name):
    (manifest,) = recipe(name)
    cluster.define(manifest)
    with pytest.raises(Refused, match=r"unknown field.*spec.misspelt"):
        cluster.create({**manifest, "spec": {**manifest["spec"], "misspelt": 1}}, restricted)
    cluster.create(manifest, restricted)


@needs("helm")
@pytest.mark.parametrize(
    "view", [{}, {**VIEW, **IN_A_FOLDER}, EVERYTHING["view"]], ids=["defaults", "folder", "s3"]
)
def test_the_chart_is_admitted_under_restricted(cluster, restricted, view):
    made = chart({"view": view}, "--namespace", restricted)
    assert admit(cluster, restricted, made) == (1 if view else 0)


@needs("helm")
def test_the_daemon_set_needs_a_namespace_that_allows_host_paths(cluster, restricted):
    privileged = cluster.namespace("privileged")
    made = chart(EVERYTHING, "--namespace", privileged)
    assert admit(cluster, privileged, made) == 2
    (pod,) = pods_in([each for each in made if each["kind"] == "DaemonSet"])
    with pytest.raises(Refused, match=r"violates PodSecurity.*hostPath"):
        cluster.create(pod, restricted)


@needs("helm")
def test_the_operators_crds_take_the_charts_monitors_and_rules(cluster, restricted):
    custom = list(filter(is_custom, chart(EVERYTHING, "--namespace", restricted)))
    assert sorted(each["kind"] for each in custom) == ["PodMonitor", "PodMonitor", "PrometheusRule"]
    for manifest in custom:
        cluster.define(manifest)
        cluster.create(manifest, restricted)


@needs("helm")
def test_helm_installs_the_chart_and_upgrades_it_to_have_the_page(cluster, restricted):
    for manifest in filter(is_custom, chart({})):
        cluster.define(manifest)
    flags = ["gradwatch", CHART, f"--kubeconfig={cluster.kubeconfig}", f"--namespace={restricted}"]
    assert "There is no DaemonSet" in run("helm", "install", *flags)
    page = "enabled=true image.repository=team/gradwatch tokenSecret=token claim=training"
    settings = [f"--set=view.{each}" for each in [*page.split(), "archive=/shared/gradwatch"]]
    notes = run("helm", "upgrade", *flags, *settings)
    (service,) = cluster.ask(f"/api/v1/namespaces/{restricted}/services")["items"]
    name, port = service["metadata"]["name"], service["spec"]["ports"][0]["port"]
    assert f"--page-url=http://{name}.{restricted}:{port}" in notes
    assert all(f"--page-url=http://{name}:{port}" in str(recipe(each)) for each in TRAINING_RECIPES)


def test_the_jobs_pods_have_the_names_and_variables_that_their_commands_use(cluster, restricted):
    service, manifest = recipe("indexed-job")
    first, _ = Job(cluster, restricted, manifest).all_pods()
    assert service["spec"]["selector"].items() <= first["metadata"]["labels"].items()
    assert first["spec"]["subdomain"] == service["metadata"]["name"]
    for container in containers_of(first):
        words = container["command"] + container.get("args", [])
        assert "--master-addr={hostname}.{subdomain}".format(**first["spec"]) in words
        assert f"--nnodes={manifest['spec']['completions']}" in words
        used = set(re.findall(r"\$\((\w+)\)", " ".join(words)))
        assert used and used <= {each["name"] for each in container["env"]}


@pytest.mark.parametrize("peer", [None, 1], ids=["alone", "after a peer's crash"])
def test_the_stop_status_fails_the_job(cluster, restricted, peer):
    job = Job(cluster, restricted, job_of("indexed-job"))
    first, second = job.all_pods()
    if peer:
        job.end(first, peer)
        patiently(lambda: job.status().get("failed"))
    job.end(second, STOPPED)
    assert patiently(job.failure) == "PodFailurePolicy"
    patiently(lambda: not job.pods())


def test_a_crash_gets_new_pods(cluster, restricted):
    job = Job(cluster, restricted, job_of("indexed-job"))
    old = job.all_pods()
    for pod in old:
        job.end(pod, 1)
    new = job.all_pods()
    assert [pod["spec"]["hostname"] for pod in new] == [pod["spec"]["hostname"] for pod in old]
    assert job.status()["failed"] == 2 and not job.failure()


def test_an_evicted_pod_is_replaced_once_it_has_ended_and_is_not_counted(cluster, restricted):
    job = Job(cluster, restricted, job_of("indexed-job"))
    first, _ = job.all_pods()
    job.evict(first)
    patiently(lambda: job.status().get("terminating"))
    time.sleep(12)  # The controller would wait for 10 s before it made another.
    assert len(job.pods()) == 2
    job.end(first, 143)
    assert job.all_pods()[0]["metadata"]["uid"] != first["metadata"]["uid"]
    assert not job.status().get("failed") and not job.failure()


@pytest.mark.parametrize("code", [STOPPED, 1])
def test_the_job_of_a_job_set_fails_with_a_reason_that_tells_a_stop(cluster, restricted, code):
    (job_set,) = recipe("jobset")
    (rule,) = job_set["spec"]["failurePolicy"]["rules"]
    job = Job(cluster, restricted, job_of("jobset"))
    job.end(job.all_pods()[1], code)
    assert rule["action"] == "FailJobSet"
    assert (patiently(job.failure) in rule["onJobFailureReasons"]) == (code == STOPPED)
