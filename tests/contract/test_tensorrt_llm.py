"""Our flags, keys and tables match TensorRT-LLM's own source, which is read and not run.

Its packages cannot be installed without GPU libraries, so `TENSORRT_LLM_SOURCE` must name the `tensorrt_llm` directory
of a checkout or an image. Without that, these tests are not collected.
"""

import ast
import json
import os
import re
from pathlib import Path

import pytest
import yaml

from e2e.harness.fleet import CHART
from e2e.models import checkpoints
from enginefleet.api.spec.llm import LlmOptions
from enginefleet.engine.llm.build_commands import build_commands
from enginefleet.engine.llm.checkpoint import rope
from enginefleet.engine.llm.checkpoint.directory import describe
from enginefleet.engine.llm.checkpoint.families import PYTORCH_ARCHITECTURES
from enginefleet.engine.llm.checkpoint.quantization import SCHEMES
from enginefleet.engine.llm.planning.limits import resolve_limits
from enginefleet.engine.llm.repository.trtllm_serve import openai_repository
from enginefleet.serving.command import OPENAI_TRACES_FLAG, openai_command

SOURCE = Path(os.environ.get("TENSORRT_LLM_SOURCE", ""))
__test__ = "TENSORRT_LLM_SOURCE" in os.environ


def definition(file: str, name: str) -> ast.ClassDef | ast.FunctionDef:
    return next(node for node in ast.parse((SOURCE / file).read_text()).body if getattr(node, "name", "") == name)


def strings(*nodes: ast.AST) -> set[str]:
    return {found.value for node in nodes for found in ast.walk(node) if isinstance(found, ast.Constant)}


def fields(file: str, *classes: str) -> set[str]:
    lines = (line for name in classes for line in definition(file, name).body)
    assigned = (
        line.target if isinstance(line, ast.AnnAssign) else getattr(line, "targets", [None])[0] for line in lines
    )
    return {target.id for target in assigned if isinstance(target, ast.Name)}


def flags(command: list[str]) -> set[str]:
    return {word.partition("=")[0] for word in command if word.startswith("--")}


@pytest.fixture
def limits(tmp_path):
    return resolve_limits(
        describe(checkpoints.tiny_llama(tmp_path)).replace(attention_window=64, recurrent_state=1), LlmOptions()
    )


@pytest.mark.parametrize(("has_engine", "own"), [(True, "TrtLlmArgs"), (False, "TorchLlmArgs")])
def test_the_server_knows_our_flags_and_options(tmp_path, limits, has_engine, own):
    repository = openai_repository("m", limits, tmp_path, tmp_path if has_engine else None)
    command = openai_command(repository.launch.to_json(), "::", ["--port=1", "--log_level=verbose", OPENAI_TRACES_FLAG])
    assert flags(command) <= strings(*definition("commands/serve.py", "serve").decorator_list)
    options = yaml.safe_load(repository.texts["llm_options.yaml"])
    assert options.keys() <= fields("llmapi/llm_args.py", "BaseLlmArgs", own)
    assert options["kv_cache_config"].keys() <= fields("llmapi/llm_args.py", "KvCacheConfig")


def test_the_compiler_knows_our_flags(limits):
    known = strings(definition("commands/build.py", "parse_arguments"))
    known |= {f"--{name}" for name in fields("plugin/plugin.py", "PluginConfig")}
    assert flags(build_commands("llama", limits, verbose=True)[-1].command) <= known


def test_the_server_has_our_routes_request_fields_and_metrics():
    routes = {"/health", "/v1/models", "/v1/completions", "/v1/chat/completions", "/prometheus/metrics"}
    assert routes <= strings(definition("serve/openai_server.py", "OpenAIServer"))
    common = {"model", "max_tokens", "temperature", "stream"}
    assert common | {"prompt", "min_tokens"} <= fields("serve/openai_protocol.py", "CompletionRequest")
    chat = definition("serve/openai_protocol.py", "ChatCompletionRequest")
    assert common | {"messages"} <= fields("serve/openai_protocol.py", chat.name) | strings(chat)
    charted = json.dumps(json.loads((CHART / "dashboards/enginefleet.json").read_text()))
    names = {name.removesuffix("_bucket") for name in re.findall(r"trtllm_(\w+)", charted)}
    assert names
    assert names <= strings(definition("metrics/collector.py", "MetricsCollector"))


def test_rope_types_and_keys_are_those_that_it_reads():
    assert {"none", *rope.KNOWN_TYPES} == fields("functional.py", "RotaryScalingType")
    read = strings(definition("_torch/attention_backend/interface.py", "RopeParams"))
    read |= strings(*(ast.parse(path.read_text()) for path in SOURCE.glob("_torch/models/modeling_qwen*.py")))
    assert {*rope.READ_KEYS, "rope_theta", "partial_rotary_factor"} <= read


def test_architectures_and_quantizations_are_its_own():
    models = " ".join(path.read_text() for path in SOURCE.glob("_torch/models/*.py"))
    assert PYTORCH_ARCHITECTURES.issubset(re.findall(r"""register_auto_model\(\s*["'](\w+)""", models))
    by_name = {name for name, scheme in SCHEMES.items() if scheme.backend == "pytorch" and not scheme.is_newer} - {
        "MXFP4"
    }
    assert by_name <= fields("quantization/mode.py", "QuantAlgo")
