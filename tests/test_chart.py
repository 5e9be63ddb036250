"""The Helm chart and the agent's pod, before a real API server. No pod is run."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from backtrail.cli.parser import build_parser
from backtrail.settings import load_settings
from infra import tools
from infra.native import free_port
from tests.support import ROOT, eventually, program

CHART = ROOT / "infra/helm/backtrail"
VALUES = [
    "--set",
    "settings.kafka=broker:9092,settings.s3_url=https://store,settings.memory_mb=768,settings.tenant_topics={acme}",
]


def helm(*words):
    return subprocess.run([tools.helm(), *map(str, words)], capture_output=True, text=True)


@pytest.fixture
def api():
    """Posts an object to an API server of its own, as a dry run."""
    server, etcd = tools.kubernetes()
    subprocess.run([program("openssl"), "genrsa", "-out", "accounts.key", "2048"], check=True, capture_output=True)
    Path("tokens.csv").write_text("for-this-test,admin,admin,system:masters\n")
    database, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    commands = [
        f"{etcd} --listen-client-urls {database} --advertise-client-urls {database} --listen-peer-urls {peers}",
        f"{server} --etcd-servers {database} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port} "
        "--endpoint-reconciler-type none --cert-dir certs --token-auth-file tokens.csv --service-account-issuer test "
        "--service-account-key-file accounts.key --service-account-signing-key-file accounts.key "
        "--disable-admission-plugins ServiceAccount --service-cluster-ip-range 10.0.0.0/24",
    ]
    processes = [subprocess.Popen(command.split(), stderr=subprocess.DEVNULL) for command in commands]
    client = httpx.Client(
        base_url=f"https://127.0.0.1:{port}", verify=False, headers={"Authorization": "Bearer for-this-test"}
    )

    def is_ready():
        with suppress(httpx.TransportError):
            return client.get("/readyz").status_code == 200

    def post(item, namespace="strict"):
        root = "/apis/" if "/" in item["apiVersion"] else "/api/"
        return client.post(
            f"{root}{item['apiVersion']}/namespaces/{namespace}/{item['kind'].lower()}s?dryRun=All&fieldValidation=Strict",
            json=item,
        )

    try:
        eventually(is_ready)
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        client.post("/api/v1/namespaces", json={"metadata": {"name": "strict", "labels": labels}}).raise_for_status()
        yield post
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_the_api_server_takes_every_object_and_each_command_is_one_of_ours(api):
    assert helm("lint", "--strict", CHART, *VALUES).returncode == 0
    items = list(filter(None, yaml.safe_load_all(helm("template", "bt", CHART, *VALUES).stdout)))
    answers = {item["metadata"]["name"] + " " + item["kind"]: api(item) for item in items}
    assert {name: (answer.status_code, answer.headers.get("warning")) for name, answer in answers.items()} == {
        f"bt-{name}": (201, None)
        for name in (
            "worker Deployment",
            "alerter Deployment",
            "watcher Deployment",
            "auditor Deployment",
            "console Deployment",
            "console Service",
            "init Job",
        )
    }
    pods = {item["metadata"]["name"]: item["spec"]["template"]["spec"] for item in items if "template" in item["spec"]}
    for pod in pods.values():
        assert build_parser().parse_args(pod["containers"][0]["args"]).handler
        settings = load_settings({each["name"]: each["value"] for each in pod["containers"][0]["env"]})
        assert (settings.memory_mb, settings.tenant_topics) == (768, ("acme",))
    assert pods["bt-worker"]["containers"][0]["resources"]["limits"] == {"memory": "768Mi"}
    assert [name for name, pod in sorted(pods.items()) if "signing.pem" in str(pod)] == ["bt-init", "bt-worker"]
    agent = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)[1])
    assert api(agent, "default").status_code == 201
    assert api(agent | {"spec": agent["spec"] | {"volums": []}}, "default").status_code == 400
    with_a_sidecar = yaml.safe_load(helm("template", "desk", ROOT / "examples/sidecar/chart").stdout)
    assert api(with_a_sidecar, "default").status_code == 201
    assert build_parser().parse_args(with_a_sidecar["spec"]["template"]["spec"]["initContainers"][0]["args"]).handler


def test_the_compose_example_puts_the_agent_on_its_sidecars_loopback(monkeypatch):
    monkeypatch.setenv("AGENT_IMAGE", "desk")
    files = ["-f", ROOT / "infra/docker-compose.yml", "-f", ROOT / "examples/sidecar/compose.yml"]
    services = yaml.safe_load(subprocess.check_output([tools.docker_compose(), *files, "config"]))["services"]
    assert (services["agent"]["network_mode"], services["sidecar"]["command"]) == ("service:sidecar", ["sidecar"])
    assert services["sidecar"]["image"] == services["processor"]["image"]


def test_the_chart_carries_the_alert_rules_and_names_what_is_missing():
    rendered = yaml.safe_load_all(helm("template", "bt", CHART, *VALUES, "--set", "alertRules.enabled=true").stdout)
    (rules,) = (item["spec"] for item in rendered if item and item["kind"] == "PrometheusRule")
    assert rules == yaml.safe_load((ROOT / "infra/prometheus-rules.yml").read_text())
    assert "set settings.kafka" in helm("template", "bt", CHART).stderr
