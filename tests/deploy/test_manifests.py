"""That the files in deploy/ agree with the binary and with each other."""

import json
import re
import subprocess
from pathlib import PurePosixPath

import pytest
import yaml

from daemons import find_program
from harness import ROOT, Server, run_gannet
from scripted import api_script

OBJECTS = {
    item["kind"]: item
    for item in (yaml.safe_load(path.read_text()) for path in ROOT.glob("deploy/kubernetes/*"))
}
TEMPLATE = OBJECTS["Deployment"]["spec"]["template"]
POD = TEMPLATE["spec"]
(CONTAINER,) = POD["containers"]
FLAGS = dict(word.split("=", 1) for word in CONTAINER["args"])
PROBES = {kind: CONTAINER[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")}
TARGETS = {
    metric["pods"]["metric"]["name"]: int(metric["pods"]["target"]["averageValue"])
    for metric in OBJECTS["HorizontalPodAutoscaler"]["spec"]["metrics"]
}
ALERTS = ROOT / "deploy/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
EXIT_SECONDS = 6  # the most that the server takes to exit after the drain


def patience_seconds(probe):
    return probe["periodSeconds"] * probe["failureThreshold"]


@pytest.fixture
def pod(tmp_path):
    """The binary with the container's arguments. Later flags replace those that need a cluster."""
    (tmp_path / "key").write_text("from-the-secret")
    model = api_script().save(tmp_path / "scripted")
    local = ["--model", model, "--device", "cpu", "--threads", 1, "--host", "127.0.0.1"]
    local += ["--port", 0, "--api-key-file", tmp_path / "key"]
    links = {"GANNET_PORT": "tcp://10.96.0.2:80", "GANNET_SERVICE_HOST": "10.96.0.2"}
    with Server(None, *CONTAINER["args"], *local, env=links) as server:
        yield server
        server.process.kill()
        server.expected_exit = server.process.wait()


def test_the_containers_arguments_give_what_the_probes_and_the_service_need(pod):
    def probe():
        return [pod.request("GET", probe["httpGet"]["path"])[0] for probe in PROBES.values()]

    def ask(headers):
        return pod.request("POST", "/generate", {"inputs": "A"}, headers)[0]

    assert probe() == [200, 200, 200]
    assert ask({}) == 401
    pod.process.terminate()
    pod.wait_for_log("no longer ready")
    assert probe() == [200, 200, 503]
    assert ask({"Authorization": "Bearer from-the-secret"}) == 200


def test_the_autoscaler_and_the_alerts_name_real_metrics(pod):
    text = pod.request("GET", "/metrics")[2].decode()
    expressions = " ".join(rule["expr"] for rule in RULES)
    names = {*TARGETS, *re.findall(r"(?:gannet_|vllm:)\w+", expressions)}
    assert names <= set(re.findall(r"^[\w:]+", text, re.MULTILINE))
    outcomes = "|".join(re.findall(r'outcome=~"(.*?)"', expressions)).split("|")
    assert set(outcomes) <= set(re.findall(r'outcome="(\w+)"', text))


def test_ports_and_labels_agree():
    (port,) = CONTAINER["ports"]
    service, budget = OBJECTS["Service"]["spec"], OBJECTS["PodDisruptionBudget"]["spec"]
    metadata = TEMPLATE["metadata"]
    assert FLAGS["--host"] == "0.0.0.0"
    assert FLAGS["--port"] == str(port["containerPort"])
    assert FLAGS["--port"] == metadata["annotations"]["prometheus.io/port"]
    assert {probe["httpGet"]["port"] for probe in PROBES.values()} == {port["name"]}
    assert [served["targetPort"] for served in service["ports"]] == [port["name"]]
    assert service["selector"] == budget["selector"]["matchLabels"] == metadata["labels"]


def test_times_and_targets_leave_room():
    delay, drain = int(FLAGS["--drain-delay-seconds"]), int(FLAGS["--drain-seconds"])
    assert patience_seconds(PROBES["readiness"]) < delay
    assert delay + drain + EXIT_SECONDS < POD["terminationGracePeriodSeconds"]
    deadline = OBJECTS["Deployment"]["spec"]["progressDeadlineSeconds"]
    assert patience_seconds(PROBES["startup"]) < deadline
    assert TARGETS["vllm:num_requests_running"] < int(FLAGS["--max-batch"])


def test_the_key_and_the_models_are_where_the_server_looks():
    volumes = {volume["name"]: volume for volume in POD["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in CONTAINER["volumeMounts"]}
    key = PurePosixPath(FLAGS["--api-key-file"])
    assert key.name in [item["path"] for item in mounts[str(key.parent)]["secret"]["items"]]
    (home,) = [variable["value"] for variable in CONTAINER["env"] if variable["name"] == "HF_HOME"]
    assert "emptyDir" in mounts[home]


def test_each_alert_fires_on_its_cause_alone(tmp_path):
    """Each case is twenty minutes of a busy, healthy replica, with at most one series changed."""
    busy = {
        "up{}": "1x20",
        "gannet_engine_healthy{}": "1x20",
        'gannet_requests_total{outcome="completed"}': "0+600x20",
        'gannet_requests_total{outcome="overloaded"}': "0+1x20",
        'gannet_requests_total{outcome="failed"}': "3x20",
        "vllm:num_requests_waiting{}": "0 90 90 " * 7,
        "gannet_preemptions_total{}": "0+1x20",
        'gannet_first_token_seconds_bucket{le="5"}': "0+590x20",
        'gannet_first_token_seconds_bucket{le="10"}': "0+600x20",
        'gannet_first_token_seconds_bucket{le="+Inf"}': "0+600x20",
    }
    cases = {
        "": {},
        "GannetDown": {"up{}": "0x20"},
        "GannetAbsent GannetStuck": {"gannet_engine_healthy{}": "0x20"},
        "GannetAbsent": {"gannet_engine_healthy{}": "1 stale"},
        "GannetFailing": {'gannet_requests_total{outcome="failed"}': "0x17 1x2"},
        "GannetRefusing": {'gannet_requests_total{outcome="overloaded"}': "0+10x20"},
        "GannetQueueing": {"vllm:num_requests_waiting{}": "20x20"},
        "GannetPreempting": {"gannet_preemptions_total{}": "0+10x20"},
        "GannetSlowToStart": {'gannet_first_token_seconds_bucket{le="5"}': "0+500x20"},
    }
    assert set(" ".join(cases).split()) == {rule["alert"] for rule in RULES}

    def as_test(names, change):
        series = [
            {"series": name.replace("{", '{job="gannet",'), "values": values.strip()}
            for name, values in (busy | change).items()
        ]
        firing = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "20m",
            "exp_samples": [{"labels": f'{{alertname="{n}"}}', "value": 1} for n in names.split()],
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}

    plan = {"rule_files": [str(ALERTS)], "tests": [as_test(*case) for case in cases.items()]}
    (tmp_path / "plan.yml").write_text(json.dumps(plan))
    for words in (["check", "rules", ALERTS], ["test", "rules", tmp_path / "plan.yml"]):
        subprocess.run([find_program("promtool"), *words], check=True)


def test_the_image_exposes_the_default_port_alone():
    """Proxies such as Traefik find a container's port by themselves when it exposes just one."""
    default = re.search(r"--port N +\(default: (\d+)\)", run_gannet("--help").stdout)[1]
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    assert re.findall(r"^EXPOSE (.*)", dockerfile, re.MULTILINE) == [default]
