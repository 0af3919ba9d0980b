"""The limits that docs/security.md states: the largest input passes, and one more is refused by name."""

import json
from functools import reduce

import pytest
from click.testing import CliRunner

from enginefleet.api.crd.definitions import openapi_schema
from enginefleet.api.model import InferenceModel
from enginefleet.api.problem import Problem
from enginefleet.cli.main import main
from enginefleet.diagnosis import Reason

SAMPLE = {"shape": [1], "data": [1]}


def span(rank=1):
    return {corner: [1] * rank for corner in ("min", "opt", "max")}


def named(count, value):
    return {f"x{index}": value for index in range(count)}


# The field, its limit, and a value of a given size for the field's first two steps.
LIMITS = [
    ("storageUri", 4096, lambda size: "s3://bucket/".ljust(size, "m")),
    ("replicas", 10_000, int),
    ("build.timeoutSeconds", 86_400, int),
    ("build.profiles", 16, lambda size: [{"x": span()}] * size),
    ("build.profiles[0]", 128, lambda size: [named(size, span())]),
    ("build.profiles[0].x.max", 8, lambda size: [{"x": span(size)}]),
    ("validation.samples", 8, lambda size: [{"x": SAMPLE}] * size),
    ("validation.samples[0]", 128, lambda size: [named(size, SAMPLE)]),
    ("validation.samples[0].x.data", 4096, lambda size: [{"x": {"shape": [size], "data": [1] * size}}]),
]


def refused_fields(field, value):
    steps = field.partition("[")[0].split(".")
    spec = {"storageUri": "s3://bucket/m"} | reduce(lambda inner, step: {step: inner}, reversed(steps), value)
    model = {"apiVersion": "enginefleet.dev/v1alpha1", "kind": "InferenceModel", "metadata": {"name": "m"}}
    result = CliRunner().invoke(main, ["validate", "-o", "json", "-"], input=json.dumps(model | {"spec": spec}))
    return [problem["field"] for problem in json.loads(result.stdout)["problems"]]


def limit_in_the_crd(field):
    node = openapi_schema(InferenceModel)["properties"]["spec"]
    for step in field.replace("[0]", ".0").split("."):
        node = node.get("items") or node.get("additionalProperties") or node["properties"][step]
    return next(node[key] for key in ("maximum", "maxLength", "maxItems", "maxProperties") if key in node)


@pytest.mark.parametrize(("field", "limit", "of_size"), LIMITS, ids=[field for field, *_ in LIMITS])
def test_a_spec_is_bounded(field, limit, of_size):
    assert refused_fields(field, of_size(limit)) == []
    assert f"spec.{field}" in refused_fields(field, of_size(limit + 1))
    assert limit_in_the_crd(field) == limit


def test_a_message_in_status_is_cut():
    assert Problem.of(Reason.CORRUPT_ONNX, "x" * 100_000).message == "x" * 1500
