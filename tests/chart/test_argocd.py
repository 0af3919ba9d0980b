"""The Argo CD health check in the examples, run against each state of a model."""

from datetime import UTC, datetime

import pytest
import yaml
from lupa.lua51 import LuaRuntime  # the version that Argo CD's interpreter implements

from enginefleet.api.model_status import Condition, ModelState, ModelStatus
from enginefleet.api.names import GROUP
from tests.chart.helm import ROOT

CONFIG = yaml.safe_load((ROOT / "examples/argocd/argocd-cm.yaml").read_text())
SCRIPT = CONFIG["data"][f"resource.customizations.health.{GROUP}_InferenceModel"]


def status(state, holds, reason):
    """Builds a status as the operator writes it: `Ready` always, and `Reconciling` or `Stalled` only while true."""
    shared = {"reason": reason, "message": "why", "observed_generation": 2, "last_transition_time": datetime.now(UTC)}
    conditions = [Condition(type=kind, status=str(kind == holds), **shared) for kind in dict.fromkeys(["Ready", holds])]
    return ModelStatus(state=state, observed_generation=2, conditions=conditions).to_json()


def health(generation=2, suspend=False, **rest):
    lua = LuaRuntime()
    model = {"metadata": {"generation": generation}, "spec": {"suspend": suspend}, **rest}
    # Argo CD closes the standard libraries by default.
    visible = lua.table(obj=lua.table_from(model, recursive=True), ipairs=lua.eval("ipairs"))
    result = lua.execute("local script, visible = ... return setfenv(loadstring(script), visible)()", SCRIPT, visible)
    return result.status, result.message


@pytest.mark.parametrize(
    ("state", "holds", "reason", "expected"),
    [
        (ModelState.READY, "Ready", "Serving", "Healthy"),
        (ModelState.DEGRADED, "Ready", "Serving", "Healthy"),
        (ModelState.BUILDING, "Reconciling", "Building", "Progressing"),
        (ModelState.PENDING, "Reconciling", "NoEligibleNodes", "Progressing"),
        (ModelState.FAILED, "Reconciling", "SourceUnavailable", "Progressing"),
        (ModelState.FAILED, "Stalled", "UnsupportedOperator", "Degraded"),
        (ModelState.DEGRADED, "Stalled", "WaitingForDowntime", "Degraded"),
    ],
)
def test_follows_the_conditions(state, holds, reason, expected):
    assert health(status=status(state, holds, reason)) == (expected, f"{reason}: why")


@pytest.mark.parametrize("holds", ["Ready", "Reconciling", "Stalled"])
def test_suspended(holds):
    assert health(suspend=True, status=status(ModelState.SUSPENDED, holds, "Any"))[0] == "Suspended"


@pytest.mark.parametrize("holds", ["Ready", "Stalled"])
def test_an_earlier_generation_counts_for_nothing(holds):
    assert health(generation=3, status=status(ModelState.DEGRADED, holds, "Any"))[0] == "Progressing"


@pytest.mark.parametrize("rest", [{}, {"status": {}}, {"status": {"observedGeneration": 2}}])
def test_before_the_first_report(rest):
    assert health(**rest)[0] == "Progressing"
