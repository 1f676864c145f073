"""The RayJob of docs/kubernetes.md."""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from ng_core.config.load import load_config
from tests.support.containers import eventually, run, trusting_base
from tests.support.project import REPOSITORY
from tests.support.training import lines

MANIFEST = REPOSITORY / "examples/rayjob.yaml"
CLAIM, JOB = yaml.safe_load_all(MANIFEST.read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]
HEAD, [WORKERS] = CLUSTER["headGroupSpec"], CLUSTER["workerGroupSpecs"]


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def test_its_command_loads_and_fits_its_cluster(project):
    program, *arguments = shlex.split(JOB["spec"]["entrypoint"])
    config = load_config(arguments)
    assert (program, config.problems, config.settings.launcher) == ("ng_train", [], "ray")
    cluster, gpus = config.placement.cluster, container_of(WORKERS)["resources"]["limits"]["nvidia.com/gpu"]
    assert (cluster.nodes, cluster.gpus_per_node) == (WORKERS["replicas"], gpus)
    assert f"\nray=={CLUSTER['rayVersion']}\n" in (REPOSITORY / "constraints.txt").read_text()
    for group in (HEAD, WORKERS):
        assert (
            group["template"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
        )


def closed(schema):
    """As Kubernetes reads it with strict validation: an object has no field but those that are listed."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(field) for name, field in schema["properties"].items()}
        schema.setdefault("additionalProperties", bool(schema.get("x-kubernetes-preserve-unknown-fields")))
    for part in ("items", "additionalProperties"):
        if isinstance(schema.get(part), dict):
            schema[part] = closed(schema[part])
    return schema


@pytest.mark.slow
def test_it_fits_kuberays_schema():
    if "KUBERAY_CHECKOUT" not in os.environ:
        pytest.skip("set KUBERAY_CHECKOUT to a clone of ray-project/kuberay")
    path = Path(os.environ["KUBERAY_CHECKOUT"], "ray-operator/config/crd/bases/ray.io_rayjobs.yaml")
    crd = yaml.safe_load(path.read_text())["spec"]
    versions = {f"{crd['group']}/{version['name']}": version for version in crd["versions"] if version["served"]}
    validator = jsonschema.Draft4Validator(closed(versions[JOB["apiVersion"]]["schema"]["openAPIV3Schema"]))
    assert JOB["kind"] == crd["names"]["kind"]
    validator.validate(JOB)
    _, misspelt = yaml.safe_load_all(MANIFEST.read_text().replace("workingDir", "workDir"))
    assert ["'workDir' was unexpected" in error.message for error in validator.iter_errors(misspelt)] == [True, True]


class Pods:
    """Containers in place of pods, started as KubeRay 1.7 starts them, on a network without a route out."""

    def __init__(self, stack, image, work):
        self._stack, self._image, self._work = stack, image, work
        self._token, self.network = secrets.token_hex(16), secrets.token_hex(8)
        run("docker", "network", "create", "--internal", self.network)
        stack.callback(run, "docker", "network", "rm", self.network)

    def start(self, name, group, flags):
        container, user = container_of(group), group["template"]["spec"]["securityContext"]
        limits = container["resources"]["limits"]
        params = {"num-cpus": limits["cpu"], "num-gpus": limits.get("nvidia.com/gpu", 0), "block": "true"}
        params |= {"dashboard-agent-listen-port": 52365, "metrics-export-port": 8080} | group.get("rayStartParams", {})
        flags += "".join(f" --{key}" if value == "true" else f" --{key}={value}" for key, value in params.items())
        options = [f"--env={variable['name']}={variable['value']}" for variable in container["env"]]
        options += [f"--user={user['runAsUser']}:{user['runAsGroup']}", f"--workdir={container['workingDir']}"]
        options += [f"--volume={self._work}:{container['volumeMounts'][0]['mountPath']}", "--shm-size=1g"]
        options += ["--detach", f"--network-alias={name}", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
        id = self.run(f"ulimit -n 65536; ray start {flags} --object-store-memory={10**8}", *options).strip()
        self._stack.callback(lambda: subprocess.run(["docker", "stop", "--time=0", id]))
        self._stack.callback(subprocess.run, ["docker", "logs", "--tail=30", id])

    def run(self, script, *options):
        token = ["--env=RAY_AUTH_MODE=token", f"--env=RAY_AUTH_TOKEN={self._token}"]
        options = ["--rm", f"--network={self.network}", "--dns=127.0.0.1", "--env=OMP_NUM_THREADS=1", *token, *options]
        return run("docker", "run", *options, self._image, "/bin/bash", "-c", "--", script)

    def get(self, url):
        call = f"import urllib.request; print(urllib.request.urlopen('{url}', timeout=10).read().decode())"
        return self.run(f'python -c "{call}" 2>/dev/null; true')


@pytest.mark.docker
@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_it_trains_in_the_full_image_as_kuberay_would_run_it(project, guesser, tmp_path_factory):
    """Ray is told of GPUs that are not there, so torch takes the CPU."""
    work = project.folder / "work"
    shutil.copytree(guesser, work / "tiny")
    smaller = {"max_steps": 2, "groups_per_step": 2, "group_size": 2}
    project.write("work/env.yaml", {"policy_model": {"model_name": "tiny", "max_new_tokens": 3}, "trainer": smaller})
    run("chmod", "-R", "a+rwX", work)
    with trusting_base(tmp_path_factory.mktemp("base")) as base, contextlib.ExitStack() as stack:
        page = (REPOSITORY / "docs/kubernetes.md").read_text()
        build = next(line for line in page.splitlines() if line.startswith("docker build"))
        build = build.replace(container_of(HEAD)["image"], f"{base}-full")
        run(*shlex.split(build), "--force-rm", f"--build-arg=BASE_IMAGE={base}", cwd=REPOSITORY)
        pods = Pods(stack, f"{base}-full", work)
        pods.start("head", HEAD, "--head --dashboard-host=0.0.0.0")
        eventually(lambda: "success" in pods.get("http://head:8265/api/gcs_healthz"))
        # A worker's init container, with the memory that KubeRay gives it.
        pods.run("ray health-check --address head:6379", "--memory=256m")
        workers = [f"worker{number}" for number in range(WORKERS["replicas"])]
        for name in workers:
            pods.start(name, WORKERS, "--address=head:6379")
        for name in ("head", *workers):
            eventually(lambda name=name: "success" in pods.get(f"http://{name}:52365/api/healthz"))
        print(pods.run(f"ray job submit --address http://head:8265 -- {JOB['spec']['entrypoint']}"))

    rows = [row for row in lines(work / "results/first/metrics.jsonl") if "step_seconds" in row]
    assert [(row["step"], row["failed"]) for row in rows] == [(1, 0), (2, 0)]
    assert (work / "results/first/final/model.safetensors").exists()
