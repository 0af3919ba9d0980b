"""A checkpoint that is given where an ONNX file belongs, in the source pod and in the commands."""

import io
import json
import zipfile

import pytest
from click.testing import CliRunner

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.cli.main import main
from enginefleet.diagnosis import Reason
from tests.servers.hub import HubServer
from tests.unit.cli.commands.test_prepare import manifest
from tests.unit.source.models import write_model

HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()


def torch_archive():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("weights/data.pkl", b"\x80\x02}.")
    return content.getvalue()


WEIGHTS = {
    "model.safetensors": len(HEADER).to_bytes(8, "little") + HEADER + bytes(4),
    "pytorch_model.bin": bytes.fromhex("80028a0a6cfc9c46f9206aa850192e") + bytes(20),
    "best.pt": torch_archive(),
}


def checkpoint(directory, architecture="RobertaForSequenceClassification"):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps({"model_type": "roberta", "architectures": [architecture]}))
    for name, content in WEIGHTS.items():
        (directory / name).write_bytes(content)
    return directory


@pytest.fixture
def hub(monkeypatch):
    with HubServer() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def problem(*arguments, **spec):
    result = CliRunner().invoke(main, [*map(str, arguments), "-o", "json"], manifest(**spec), catch_exceptions=False)
    (found,) = json.loads(result.stdout)["problems"]
    return found["reason"], found["message"]


@pytest.mark.parametrize("path", ["", "/model.onnx", "/onnx/model.onnx", "/config.json", *(f"/{n}" for n in WEIGHTS)])
def test_a_classifier_on_the_hub_gets_its_export_command(pod, site, hub, path):
    hub.publish("acme/tone", checkpoint(site))
    failure = pod.failure(f"hf://acme/tone{path}")
    assert failure.reason is Reason.NOT_ONNX
    assert "text classifier (RobertaForSequenceClassification)" in failure.message
    assert "optimum-cli export onnx --model acme/tone --task text-classification exported" in failure.message


@pytest.mark.parametrize("path", ["tone", "tone/", "tone/model.onnx", "tone/best.pt"])
def test_a_classifier_in_a_pvc_gets_its_export_command(pod, site, path):
    checkpoint(site / "tone", "BertModel")
    failure = pod.failure(f"pvc://claim/{path}", claim_directory=str(site))
    assert failure.reason == Reason.NOT_ONNX
    assert "--model DIRECTORY --task feature-extraction" in failure.message


def test_weights_that_are_too_large_to_fetch_are_known_by_their_name(pod, site, monkeypatch):
    monkeypatch.setattr("enginefleet.engine.onnx.graph.loading.LARGEST_GRAPH_BYTES", 10)
    checkpoint(site, "Qwen2ForCausalLM")
    failure = pod.failure("pvc://claim/model.safetensors", claim_directory=str(site), policy=SourcePolicy())
    assert failure.reason == Reason.NOT_ONNX
    assert "modelFormat.name: tensorrt-llm" in failure.message


def test_weights_alone_on_a_web_server_are_named(pod, site, web):
    (site / "best.pt").write_bytes(WEIGHTS["best.pt"])
    failure = pod.failure(f"{web.url}/best.pt?signed=1")
    assert failure.reason == Reason.NOT_ONNX
    assert "a PyTorch file, not ONNX" in failure.message


def test_a_wrong_path_or_a_cut_file_beside_a_configuration_keeps_its_reason(pod, site, hub):
    (site / "cut.onnx").write_bytes(write_model(checkpoint(site) / "onnx" / "model.onnx")[:20])
    hub.publish("acme/tone", site)
    assert pod.reason("hf://acme/tone/modle.onnx") is Reason.SOURCE_NOT_FOUND
    assert pod.reason("hf://acme/tone/cut.onnx") is Reason.CORRUPT_ONNX


@pytest.mark.parametrize("name", ["", "config.json", *WEIGHTS])
def test_the_commands_name_a_local_classifier(tmp_path, name):
    model = checkpoint(tmp_path / "my tone") / name
    reason, message = problem("validate", "-", "--model", model)
    assert reason == "NotONNX"
    assert f"--model '{tmp_path}/my tone' --task text-classification" in message
    assert problem("prepare", model, "--out", tmp_path / "out") == (reason, message)


def test_an_encoder_decoder_is_not_promised_one_file(tmp_path):
    config = {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "several graphs" in problem("validate", "-", "--model", tmp_path)[1]


def test_a_directory_that_has_its_export_names_that_file(tmp_path):
    write_model(checkpoint(tmp_path) / "onnx" / "model.onnx")
    reason, message = problem("validate", "-", "--model", tmp_path)
    assert reason == "InvalidSpec"
    assert message.endswith(f"such as {tmp_path}/onnx/model.onnx")


def test_a_classifier_that_is_given_as_a_language_model_gets_the_command_too(tmp_path):
    _, message = problem("validate", "-", "--model", checkpoint(tmp_path), modelFormat={"name": "tensorrt-llm"})
    assert "--task text-classification" in message
