"""The containers that Compose and Kubernetes would start, as their own tools render the files."""

import json
import re
from dataclasses import dataclass, field
from functools import cache

import yaml

from harness.processes import ROOT, clean_environment
from tests.deploy.images import read_images
from tests.deploy.programs import find, output_of

DEPLOY = ROOT / "deploy"
MANUAL = ROOT / "docs/operating.md"
MONITORING_PAGE = ROOT / "docs/monitoring.md"
GATEWAY_KEY = "a-key-for-the-tests"
SECRET = {
    "redis-password": "a-password-for-the-tests",
    "keys.toml": f'[[keys]]\nkey = "{GATEWAY_KEY}"\ntenant = "default"\n',
    "hf-token": "",
}
COMPOSE_FILES = {
    "compose": ["compose.yaml"],
    "compose-gpu": ["compose.yaml", "compose.gpu.yaml"],
    "compose-tgi": ["compose.yaml", "compose.tgi.yaml"],
}
FLEETS = [*COMPOSE_FILES, "kubernetes"]


@dataclass
class Container:
    arguments: list[str]
    environment: dict[str, str]
    grace: float
    """Seconds from SIGTERM to SIGKILL."""
    ports: list[int]
    files: dict[str, str] = field(default_factory=dict)


def container_of(fleet, name):
    return _from_kubernetes(name) if fleet == "kubernetes" else _from_compose(fleet, name)


@cache
def compose_project(fleet):
    """Compose refuses files that break its schema or refer to something that they do not define."""
    files = [f"--file={DEPLOY / name}" for name in COMPOSE_FILES[fleet]]
    command = [find("docker-compose"), "--env-file=/dev/null", *files, "config", "--format=json"]
    return json.loads(output_of(*command, env=clean_environment({"GATEWAY_KEY": GATEWAY_KEY})))


@cache
def manifests():
    return list(yaml.safe_load_all(output_of(find("kustomize"), "build", DEPLOY / "kubernetes")))


def manifest(kind, name):
    [found] = (item for item in manifests() if (item["kind"], item["metadata"]["name"]) == (kind, name))
    return found


def pod_of(name):
    return manifest("StatefulSet" if name == "redis" else "Deployment", name)["spec"]["template"]


def _from_compose(fleet, name):
    project = compose_project(fleet)
    service = project["services"][name]
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", service.get("stop_grace_period", "10s")).groups(0)
    container = Container(
        service["command"],
        {name: value for name, value in service.get("environment", {}).items() if value is not None},
        grace=60 * int(minutes) + int(seconds),
        ports=[port["target"] for port in service.get("ports", [])],
        files={
            item["target"]: project["configs"][item["source"]]["content"]
            for item in service.get("configs", [])
        },
    )
    return _on_image(container, service["build"]["target"]) if "build" in service else container


def _from_kubernetes(name):
    pod = pod_of(name)["spec"]
    [spec] = pod["containers"]
    environment = {}
    for source in spec.get("envFrom", []):
        environment |= manifest("ConfigMap", source["configMapRef"]["name"])["data"]
    for item in spec["env"]:
        environment[item["name"]] = item.get("value") or SECRET[item["valueFrom"]["secretKeyRef"]["key"]]
    mounts = {mount["name"]: mount["mountPath"] for mount in spec["volumeMounts"]}
    pause = spec["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in spec else 0
    container = Container(
        [re.sub(r"\$\((\w+)\)", lambda found: environment[found[1]], word) for word in spec.get("args", [])],
        environment,
        grace=pod.get("terminationGracePeriodSeconds", 30) - pause,
        ports=[port["containerPort"] for port in spec["ports"]],
        files={
            f"{mounts[volume['name']]}/{item['path']}": SECRET[item["key"]]
            for volume in pod.get("volumes", [])
            for item in volume.get("secret", {}).get("items", [])
        },
    )
    repository, _, tag = spec["image"].rpartition(":")
    return _on_image(container, tag) if repository.endswith("chat-worker") else container


def _on_image(container, target):
    image = read_images()[target]
    command = image.command(container.arguments)
    container.arguments = command[command.index("chat-worker") + 1 :]
    container.environment = image.environment | container.environment
    return container
