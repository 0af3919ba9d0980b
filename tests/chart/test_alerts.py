"""The rendered alerts under promtool. Each series has one sample a minute."""

from dataclasses import dataclass

import pytest
import yaml

from enginefleet.controller.metrics import GAUGES
from tests.chart.helm import alert_rules, run

MINUTES = 130
MODEL = {"namespace": "team", "model": "minilm"}
CLASS = MODEL | {"gpu_class": "l4"}
AGENT = {"node": "gpu-1", "runtime": "default"}


@dataclass(frozen=True)
class Case:
    alert: str
    metric: str
    labels: dict[str, str]
    fires_after: int
    """Minutes after the series appears at minute 0."""
    value: int = 1


def failure(alert, stage, reason, fires_after=2, gpu_class="l4"):
    return Case(alert, "model_failure", MODEL | {"gpu_class": gpu_class, "stage": stage, "reason": reason}, fires_after)


CASES = [
    failure("EngineBuildFailed", "Fetch", "SourceNotFound", gpu_class=""),
    failure("EngineBuildFailed", "Check", "CorruptONNX", gpu_class=""),
    failure("EngineBuildFailed", "Build", "UnsupportedOperator"),
    failure("EngineBuildFailed", "Verify", "TritonConfigMismatch"),
    failure("ModelLoadFailed", "Load", "EngineCorrupt"),
    failure("EngineAccuracyLoss", "Verify", "AccuracyLoss", fires_after=1),
    failure("FailedEngineServing", "Verify", "ServingFailedEngine", fires_after=1),
    Case("EngineBuildStuck", "engine_pending_since_timestamp_seconds", CLASS | {"reason": "WaitingForGpu"}, 92, 0),
    Case("GPUUnusable", "gpu_unusable", AGENT | {"reason": "DriverTooOld"}, 5),
    Case("ModelReplicasMissing", "model_replicas_missing", MODEL | {"reason": "Unschedulable"}, 15, 2),
    failure("LatencyTargetUnreachable", "Scale", "NoGpuForLoad", fires_after=5, gpu_class=""),
    Case("RolloutBlocked", "model_rollout_blocked", MODEL | {"reason": "WaitingForDowntime"}, 15),
    failure("InterfaceChangeHeld", "Check", "InterfaceChanged", fires_after=1, gpu_class=""),
    Case("ModelWaitingTooLong", "model_wait_overdue", MODEL | {"reason": "WaitingForGpu"}, 5),
    failure("CanaryWithdrawn", "Load", "CanaryFailed", fires_after=1, gpu_class=""),
    failure("ModelAccessBroken", "Access", "TokenSecretMissing", gpu_class=""),
    failure("CanaryWithdrawn", "Verify", "CanaryDiffers", fires_after=1, gpu_class=""),
    Case("ServerRestarted", "model_restarted", MODEL | {"reason": "IllegalMemoryAccess"}, 1),
    Case("TuningFailed", "model_tuning_failed", MODEL | {"gpu_class": "l4", "reason": "TuningFailed"}, 5),
    Case("AgentSilent", "agent_up", AGENT, 15, 0),
]
ROUTED = CLASS | {"release": "abc"}
# The reason, the labels, the minutes until it fires, and each counter's growth a minute when all is well and when not.
ROUTER_CASES = {
    "RouterServerErrors": (
        "ServerErrors",
        ROUTED,
        6,
        [
            ("requests_total", {"outcome": outcome}, *growth)
            for outcome, growth in {"ok": (96, 94), "server_error": (4, 6), "client_error": (900, 900)}.items()
        ],
    ),
    "RouterSlowAnswers": (
        "SlowAnswers",
        ROUTED,
        11,
        [
            ("request_seconds_bucket", {"le": bound}, *growth)
            for bound, growth in {"30": (995, 980), "60": (1000, 1000), "+Inf": (1000, 1000)}.items()
        ],
    ),
    "RouterRefusing": ("NoPodReady", MODEL, 2, [("expired_requests_total", {}, 0, 1)]),
    "RouterOverloaded": ("Overloaded", MODEL, 2, [("shed_requests_total", {}, 0, 1)]),
}
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.alert}-{case.labels.get('stage', '')}")


def selector(labels):
    return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items() if value) + "}"


def series(metric, labels, pod, start, end, value):
    """Builds a series that runs from minute `start` until before `end`. The value may be a function of the minute."""
    assert set(labels) == set(GAUGES[metric][0] if metric in GAUGES else ())
    samples = [str(value(minute) if callable(value) else value) for minute in range(start, end)]
    values = " ".join(["_"] * start + samples + ["stale"])
    return {"series": f"enginefleet_{metric}{selector(labels | {'pod': pod})}", "values": values}


def replica(pod, start=0, end=MINUTES, leads=1, reconciled=lambda minute: minute * 60):
    return [
        series("leader", {}, pod, start, end, leads),
        series("last_reconcile_timestamp_seconds", {}, pod, start, end, reconciled),
    ]


def symptom(case, pod, start, end):
    return series(case.metric, case.labels, pod, start, end, case.value)


def alert_of(case):
    labels = {"reason": "AgentNotReady"} | case.labels | {"alertname": case.alert}
    return labels if case.alert == "EngineBuildFailed" else labels | {"stage": ""}


@pytest.fixture(scope="module")
def spec():
    return alert_rules()


@pytest.fixture
def promtool(spec, tmp_path):
    def check(inputs, firing, **more):
        """`firing` maps a minute to the labels of all the alerts that fire then."""
        expectations = [
            {
                "expr": 'max without (alertstate, severity) (ALERTS{alertstate="firing"})',
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": selector(labels), "value": 1} for labels in alerts],
            }
            for minute, alerts in firing.items()
        ]
        test = {"interval": "1m", "input_series": inputs, "promql_expr_test": expectations, **more}
        (tmp_path / "rules.yaml").write_text(yaml.dump(spec))
        (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": [test]}))
        assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yaml")

    return check


def test_every_alert_has_a_case(spec):
    alerts = {rule["alert"] for group in spec["groups"] for rule in group["rules"]}
    assert alerts == {case.alert for case in CASES} | {"OperatorSilent", "ModelAnswersOnlyErrors", *ROUTER_CASES}


@each_case
def test_waits_fires_alone_and_clears(promtool, case):
    due = case.fires_after
    inputs = [*replica("a"), *replica("b", leads=0, reconciled=0), symptom(case, "a", 0, due + 2)]
    promtool(inputs, {due - 1: [], due: [alert_of(case)], due + 2: []})


@each_case
def test_fires_through_a_failover(promtool, case):
    # For a minute nobody leads, and for another the new leader has not reconciled.
    lost = case.fires_after + 1
    inputs = [
        *replica("a", end=lost),
        symptom(case, "a", 0, lost),
        *replica("b", start=lost + 1, reconciled=lambda minute: minute * 60 * (minute > lost + 1)),
        symptom(case, "b", lost + 2, lost + 4),
    ]
    promtool(inputs, {minute: [alert_of(case)] for minute in range(lost, lost + 4)} | {lost + 4: []})


@pytest.mark.parametrize("alert", ROUTER_CASES)
def test_the_routers_alerts_fire_only_past_their_limit(promtool, alert):
    reason, labels, due, counters = ROUTER_CASES[alert]
    inputs = [
        {"series": f"enginefleet_router_{metric}{selector(labels | own | model)}", "values": f"0+{growth}x20"}
        for metric, own, well, unwell in counters
        for model, growth in (({"model": "well"}, well), ({}, unwell))
    ]
    promtool([*replica("a"), *inputs], {due - 1: [], due: [labels | {"alertname": alert, "reason": reason}]})


def triton_counters(pod, member, successes, failures, reason="BACKEND"):
    labels = {"namespace": "team", "inference_model": "minilm", "pod": pod, "model": member}
    return [
        {"series": f"nv_inference_request_success{selector(labels)}", "values": successes},
        {"series": f"nv_inference_request_failure{selector(labels | {'reason': reason})}", "values": failures},
    ]


def openai_counters(pod, successes, errors, outcome="server_error"):
    return [
        {
            "series": f"enginefleet_openai_requests_total{selector(MODEL | {'pod': pod, 'outcome': name})}",
            "values": values,
        }
        for name, values in (("success", successes), (outcome, errors))
    ]


def test_a_pod_in_which_a_model_answers_only_errors_needs_no_router_to_be_noticed(promtool):
    none, many = "7x20", "0+60x20"
    inputs = [
        *triton_counters("broken", "encoder", none, many),
        *triton_counters("broken", "tokenizer", many, none),
        *triton_counters("some-bad-requests", "encoder", many, many),
        *triton_counters("one-bad-request", "encoder", none, "0 1x19"),
        *triton_counters("impatient-clients", "encoder", none, many, "CANCELED"),
        *openai_counters("broken-chat", none, many),
        *openai_counters("bad-prompts", none, many, "client_error"),
        *openai_counters("some-faults", many, many),
    ]
    alert = MODEL | {"alertname": "ModelAnswersOnlyErrors", "reason": "OnlyErrors"}
    promtool([*replica("a"), *inputs], {3: [], 4: [alert | {"pod": pod} for pod in ("broken", "broken-chat")]})


def test_a_queue_that_never_empties_is_overload_though_nothing_is_refused(promtool):
    inputs = [
        {"series": f"enginefleet_router_queued_requests{selector(MODEL | model)}", "values": values}
        for model, values in (({"model": "bursty"}, "0 80 80 0 80 80 0 80 80 0"), ({}, "0 80x20"))
    ]
    promtool([*replica("a"), *inputs], {5: [], 8: [MODEL | {"alertname": "RouterOverloaded", "reason": "Overloaded"}]})


def test_a_burst_that_passes_is_no_alert_and_each_reason_of_a_missed_target_is_one(promtool):
    full, slow = (
        failure("LatencyTargetUnreachable", "Scale", r, gpu_class="")
        for r in ("MaxReplicasReached", "TooSlowForTarget")
    )
    inputs = [*replica("a"), symptom(full, "a", 0, 4), symptom(slow, "a", 5, 12), symptom(full, "a", 12, 20)]
    promtool(inputs, {3: [], 5: [], 10: [alert_of(slow)], 17: [alert_of(full)]})


def test_a_failover_does_not_restart_the_wait(promtool):
    case = next(case for case in CASES if case.alert == "ModelReplicasMissing")
    inputs = [*replica("a", end=8), symptom(case, "a", 0, 8), *replica("b", start=10), symptom(case, "b", 10, 20)]
    promtool(inputs, {14: [], 15: [alert_of(case)]})


def test_a_failover_does_not_revive_what_was_fixed(promtool):
    case = CASES[0]
    inputs = [*replica("a", end=4), symptom(case, "a", 0, 3), *replica("b", start=8)]
    promtool(inputs, {2: [alert_of(case)]} | {minute: [] for minute in range(3, 10)})


def test_quiet_where_nobody_has_to_act(promtool):
    inputs = [
        *replica("a"),
        series("agent_up", AGENT, "a", 0, MINUTES, 1),
        series("model_replicas_missing", MODEL | {"reason": "Suspended"}, "a", 0, MINUTES, 1),
        symptom(failure("", "Schedule", "Unschedulable"), "a", 0, MINUTES),
    ]
    promtool(inputs, {MINUTES - 1: []})


@pytest.mark.parametrize(
    ("inputs", "due"),
    [
        pytest.param([], 5, id="not scraped"),
        pytest.param(replica("a", leads=0), 5, id="no leader"),
        pytest.param(replica("a", reconciled=0), 7, id="no reconcile"),
        pytest.param([*replica("a", 1, 2, leads=0), *replica("c", 3, 5, reconciled=0)], 5, id="crash loop"),
    ],
)
def test_operator_silent(promtool, inputs, due):
    silent = {"alertname": "OperatorSilent", "reason": "NotReconciling"}
    promtool([*inputs, *replica("b", start=10)], {due - 1: [], due: [silent], 10: []})


@pytest.mark.parametrize(("case", "place"), [(CASES[0], "Fetch"), (CASES[2], "Build on l4")])
def test_description_names_the_cause_and_the_next_step(promtool, case, place):
    annotations = {
        "summary": "No engine could be made for a model.",
        "description": f"team/minilm failed at stage {place}: {case.labels['reason']}. "
        "Run `enginefleet explain minilm -n team`.",
    }
    labels = {name: value for name, value in case.labels.items() if value} | {"severity": "warning"}
    expected = {"exp_labels": labels, "exp_annotations": annotations}
    test = {"alertname": case.alert, "eval_time": "2m", "exp_alerts": [expected]}
    promtool([*replica("a"), symptom(case, "a", 0, 3)], {}, alert_rule_test=[test])
