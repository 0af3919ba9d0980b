"""Every field, chart value, annotation, command, flag and page that a remedy names exists."""

import re
from pathlib import Path

import pytest
import yaml

from enginefleet.api import names
from enginefleet.api.crd.definitions import openapi_schema
from enginefleet.api.model import InferenceModel
from enginefleet.api.waits import WaitReason
from enginefleet.cli.main import main
from enginefleet.controller.views import Role
from enginefleet.diagnosis import Reason

ROOT = Path(__file__).parents[2]
# What looks like a name of ours, and is a file, or belongs to Kubernetes, NVIDIA's software or a library.
FOREIGN = {
    *(
        "ca.crt",
        "tls.crt",
        "tls.key",
        "config.json",
        "config.pbtxt",
        "model.onnx",
        "weights.bin",
        "inferencemodel.spec",
    ),
    *("emptyDir", "hostNetwork", "startupProbe", "nvidia.com", "mig.config", "driver.enabled"),
    *("cudaMallocAsync", "initLibNvInferPlugins", "vGPU", "vSphere", "gRPC", "pciPassthru0.cfg.enable_uvm"),
    *("grpc.max_receive_message_length", "numpy.savez", "onnx.save", "onnx.checker.check_model"),
}


def schema_paths(node, prefix=""):
    for name, child in node.get("properties", {}).items():
        yield prefix + name
        yield from schema_paths(child.get("items", child), f"{prefix}{name}.")


def value_paths(values, prefix=""):
    for name, child in values.items() if isinstance(values, dict) else ():
        yield prefix + name
        yield from value_paths(child, f"{prefix}{name}.")


_MODEL = openapi_schema(InferenceModel)["properties"]
FIELDS = {*schema_paths(_MODEL["spec"]), *schema_paths(_MODEL["status"], "status.")}
VALUES = set(value_paths(yaml.safe_load((ROOT / "charts/enginefleet/values.yaml").read_text())))


def unknown_names(remedy):
    text = remedy.replace("<name>", "default")
    yield from (value for value in re.findall(r"chart\svalue ([\w.]*\w)", text) if value not in VALUES)
    yield from (page for page in re.findall(r"docs/[\w-]+\.md", text) if not (ROOT / page).is_file())
    yield from (key for key in re.findall(r"enginefleet\.dev/[\w-]+", text) if key not in vars(names).values())
    yield from (role for role in re.findall(r"enginefleet\.dev/role=(\w+)", text) if role not in list(Role))
    for name, arguments in re.findall(r"`enginefleet (\w+)([^`]*)`", text):
        command = main.get_command(None, name)
        options = {option for parameter in command.params for option in parameter.opts} if command else set()
        yield from [] if command else [name]
        yield from (flag for flag in re.findall(r" (-[\w-]+)", arguments) if flag not in options)
    known = FIELDS | VALUES | FOREIGN | {field.rpartition(".")[2] for field in FIELDS}
    words = re.findall(r"(?<![\w.-])[a-z]\w*(?:\.[a-z]\w*)*", re.sub(r"docs/[\w-]+\.md|enginefleet\.dev/", "", text))
    yield from (word for word in words if re.search("[.A-Z]", word) and word not in known)


@pytest.mark.parametrize("reason", [*Reason, *WaitReason])
def test_all_that_a_remedy_names_exists(reason):
    assert list(unknown_names(reason.remedy)) == []


@pytest.mark.parametrize(
    ("remedy", "unknown"),
    [
        ("Raise build.workspaceGiB.", "build.workspaceGiB"),
        ("Correct storageUrl.", "storageUrl"),
        ("Set the chart value replicas.", "replicas"),
        ("Set the annotation enginefleet.dev/again.", "enginefleet.dev/again"),
        ("See `kubectl get pods -l enginefleet.dev/role=keeper`.", "keeper"),
        ("Run `enginefleet mend MODEL`.", "mend"),
        ("Run `enginefleet logs MODEL --loud`.", "--loud"),
        ("See docs/absent.md.", "docs/absent.md"),
    ],
)
def test_a_name_that_does_not_exist_is_noticed(remedy, unknown):
    assert list(unknown_names(remedy)) == [unknown]
