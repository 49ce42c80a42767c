"""The dashboard, the alerts and the manual name only metrics, labels and values that exist."""

import json
import re
from itertools import combinations
from pathlib import Path
from typing import get_args

import promql_parser
import pytest
import yaml
from prometheus_client.metrics import MetricWrapperBase

from tests.deploy.fleets import DEPLOY, MONITORING_PAGE, pod_of
from tests.deploy.programs import find, output_of
from worker import errors
from worker.gateway import metrics as gateway_metrics
from worker.gateway.server import ROUTES
from worker.protocol import FinishReason
from worker.queue import metrics as queue_metrics
from worker.reply.tools.caller import CallOutcome
from worker.telemetry import metrics as worker_metrics

MONITORING = DEPLOY / "monitoring"
SCENARIOS = Path(__file__).with_name("alerts.test.yaml")
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
[GROUP] = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]

METRICS = {
    family.name + "_total" * (family.type == "counter"): (
        family.type,
        set(getattr(metric, "_labelnames", ())),
    )
    for module in (worker_metrics, queue_metrics, gateway_metrics)
    for metric in vars(module).values()
    if isinstance(metric, MetricWrapperBase | worker_metrics.Sampled)
    for family in metric.collect()
}
FROM_SCRAPING = {"job", "instance", "gpu"}
VALUES = {
    "code": {kind.code for kind in vars(errors).values() if hasattr(kind, "code")},
    "route": set(ROUTES),
    "finish_reason": set(get_args(FinishReason)),
    "outcome": set(get_args(CallOutcome)),
}


def series_of(selector):
    """The metric that a selector reads, its type, and its labels."""
    if selector.name.startswith("process_"):
        return selector.name, "gauge", FROM_SCRAPING
    name = re.sub("(?<=_seconds)_(bucket|sum|count)$", "", selector.name)
    assert name in METRICS, f"{selector.name} is no metric"
    kind, labels = METRICS[name]
    assert (kind == "histogram") == (name != selector.name), f"{selector.name} is no series"
    return name, kind, labels | FROM_SCRAPING | ({"le"} if selector.name.endswith("_bucket") else set())


def nodes_of(expression, kind):
    nodes = []
    promql_parser.walk(expression, lambda node: nodes.append(node))
    nodes += [node.vector_selector for node in nodes if isinstance(node, promql_parser.MatrixSelector)]
    return [node for node in nodes if isinstance(node, kind)]


def labels_of(expression):
    """Those that its result can have. It is checked on the way."""
    match expression:
        case promql_parser.VectorSelector():
            *_, labels = series_of(expression)
            for matcher in expression.matchers.matchers:
                assert matcher.name in labels, f"{expression.name} has no label {matcher.name}"
                if matcher.name in VALUES:
                    assert set(matcher.value.split("|")) <= VALUES[matcher.name]
            return labels
        case promql_parser.MatrixSelector():
            return labels_of(expression.vector_selector)
        case promql_parser.AggregateExpr():
            kept = set(expression.modifier.labels if expression.modifier else ())
            assert kept <= labels_of(expression.expr), f"{expression} groups by a label that is not there"
            return kept
        case promql_parser.Call():
            if expression.func.name in ("rate", "increase"):
                assert series_of(expression.args[0].vector_selector)[1] != "gauge"
            return set().union(*map(labels_of, expression.args))
        case promql_parser.BinaryExpr():
            return labels_of(expression.lhs) | labels_of(expression.rhs)
        case promql_parser.ParenExpr():
            return labels_of(expression.expr)
    assert isinstance(expression, promql_parser.NumberLiteral)
    return set()


def parse(query):
    return promql_parser.parse(query.replace("$__rate_interval", "1m"))


@pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])
def test_an_alert_names_only_what_exists(rule):
    quoted = set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"])))
    assert quoted <= labels_of(parse(rule["expr"]))


def test_the_dashboard_names_only_what_exists_and_shows_every_metric():
    shown = set()
    for target in TARGETS:
        expression = parse(target["expr"])
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels_of(expression)
        shown |= {series_of(node)[0] for node in nodes_of(expression, promql_parser.VectorSelector)}
    assert shown - METRICS.keys() == {"process_resident_memory_bytes"}
    assert shown >= METRICS.keys()
    assert set(re.findall(r"chat_worker_\w+", str(DASHBOARD["templating"]))) <= METRICS.keys()


def test_the_panels_have_their_own_ids_and_places_and_use_declared_variables():
    def cells(x, y, w, h):
        return {(column, row) for column in range(x, x + w) for row in range(y, y + h)}

    for one, other in combinations(DASHBOARD["panels"], 2):
        assert one["id"] != other["id"]
        assert not cells(**one["gridPos"]) & cells(**other["gridPos"])
    declared = {variable["name"] for variable in DASHBOARD["templating"]["list"]}
    assert set(re.findall(r"\$\{?(\w+)", json.dumps(DASHBOARD))) == {*declared, "__rate_interval", "__all"}


def test_the_manual_lists_every_metric_and_alert():
    manual = MONITORING_PAGE.read_text()
    rows = re.findall(r"^\| `(\w+)` \| (counter|gauge|histogram) \|([^|]*)\|", manual, re.MULTILINE)
    listed = {f"chat_worker_{name}": (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows}
    assert listed == METRICS
    alerts = re.findall(r"^\| `([A-Z]\w+[a-z])` \|", manual, re.MULTILINE)
    assert [f"ChatWorker{name}" for name in alerts] == [rule["alert"] for rule in GROUP["rules"]]


def test_each_alert_fires_when_it_should_and_only_then():
    output_of(find("promtool"), "check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")
    output_of(find("promtool"), "test", "rules", SCENARIOS)
    fired = set(re.findall(r'alertname="(\w+)"', SCENARIOS.read_text()))
    assert fired == {rule["alert"] for rule in GROUP["rules"]}


def test_the_scrape_configuration_is_valid_and_finds_workers_and_gateways(tmp_path):
    configuration = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    # Debian builds promtool without discovery for Kubernetes.
    [discovery] = configuration["scrape_configs"][0].pop("kubernetes_sd_configs")
    (copy := tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(configuration))
    output_of(find("promtool"), "check", "config", "--syntax-only", copy)
    assert all((MONITORING / name).is_file() for name in configuration["rule_files"])
    label, value = discovery["selectors"][0]["label"].split("=")
    found = [pod_of(name)["metadata"]["labels"][label] == value for name in ("gateway", "worker", "redis")]
    assert found == [True, True, False]
