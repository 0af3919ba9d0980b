"""The generated Triton repositories are complete and consistent, as Triton's own protobuf reads them."""

import codecs
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from e2e.models.checkpoints import tiny_llama, tiny_llava, tiny_vila
from enginefleet.engine.llm import image
from enginefleet.engine.llm.repository.ensemble import client_interface
from enginefleet.engine.llm.repository.pytorch_backend import pytorch_repository
from enginefleet.engine.llm.repository.tensorrt_backend import engine_repository
from tests.unit.engine.llm.configs import LLAVA, SMOLLM, VILA, described, limits

KINDS = {
    "text": (SMOLLM, tiny_llama, {"tensor_parallelism": 3}),
    "llava": (LLAVA, tiny_llava, {"max_batch_size": 32}),
    "vila": (VILA, tiny_vila, {"max_images_per_request": 4}),
    "llmapi": (SMOLLM, tiny_llama, {"max_batch_size": 4, "max_seq_len": 1000, "tensor_parallelism": 3}),
}
TEMPLATES = ("inflight_batcher_llm/preprocessing", "inflight_batcher_llm/postprocessing", "llmapi/tensorrt_llm")
STOCK_ENCODER = """
import os
SEEN = dict(os.environ)
class TritonPythonModel:
    seen = SEEN
    def postprocess_output_tensors(self, features, requests, *_):
        return [(requests[row], table) for row, table in enumerate(features)]
"""


def write(path: Path, text: str = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Writes a repository under tmp_path, and returns its launch and its models' configurations."""
    monkeypatch.setattr(image, "TRITON_MODELS", tmp_path / "image")
    for template in TEMPLATES:
        write(tmp_path / "image" / template / "1/model.py")
    write(tmp_path / "image/llmapi/tensorrt_llm/1/helpers.py")
    write(tmp_path / "image/multimodal/multimodal_encoders/1/model.py", STOCK_ENCODER)
    for name in ("language/config.json", "language/rank0.engine", "vision/config.json", "vision/model.engine"):
        write(tmp_path / "engine" / name)

    def run(kind):
        config, make, options = KINDS[kind]
        source, found = make(tmp_path / "source"), limits(config, **options)
        for path in source.rglob("tokenizer_config.json"):
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
        interface = client_interface(described(config), found, engine=kind != "llmapi")
        if kind == "llmapi":
            repository = pytorch_repository("m", found, interface, source)
        else:
            repository = engine_repository("m", described(config), found, interface, tmp_path / "engine", source)
        repository.write(tmp_path / "repository", tmp_path / "engine", source, Path.hardlink_to)
        models = (tmp_path / "repository").iterdir()
        configs = {m.name: text_format.Parse((m / "config.pbtxt").read_text(), ModelConfig()) for m in models}
        return repository.launch, configs

    return run


def parameters(config) -> dict[str, str]:
    return {key: value.string_value for key, value in config.parameters.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_every_model_is_complete(generate, tmp_path, kind):
    _, configs = generate(kind)
    assert {step.model_name for step in configs["m"].ensemble_scheduling.step} == configs.keys() - {"m"}
    for name, config in configs.items():
        assert config.name == name
        assert (tmp_path / "repository" / name / "1").is_dir()
        assert (tmp_path / "repository" / name / "1/model.py").is_file() == (config.backend == "python")
        for key, value in parameters(config).items():
            assert "${" not in value
            if value and key.endswith(("_dir", "_path")):
                assert (tmp_path / value / "config.json").is_file(), f"{name}: {key}"


@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_of_the_ensemble_is_produced_and_consumed(generate, kind):
    _, configs = generate(kind)
    ensemble = configs["m"]
    made, used = {tensor.name: tensor.data_type for tensor in ensemble.input}, set()
    optional = {tensor.name for tensor in ensemble.input if tensor.optional}
    for step in ensemble.ensemble_scheduling.step:
        model = configs[step.model_name]
        inputs, outputs = ({tensor.name: tensor for tensor in side} for side in (model.input, model.output))
        assert {name for name, tensor in inputs.items() if not tensor.optional} <= set(step.input_map)
        for own, mapped in step.input_map.items():
            assert made[mapped] == inputs[own].data_type, mapped
            assert (mapped in optional) == inputs[own].optional, mapped
            used.add(mapped)
        for own, mapped in step.output_map.items():
            assert mapped not in made
            made[mapped] = outputs[own].data_type
    assert {name: made[name] for name in made.keys() - used} == {t.name: t.data_type for t in ensemble.output}


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokenizer_loses_its_byte_order_mark(generate, tmp_path, kind):
    generate(kind)
    (placed,) = (tmp_path / "repository").rglob("tokenizer_config.json")
    assert placed.read_bytes().startswith(b"{")


def test_a_text_engine_is_loaded_by_every_rank(generate):
    launch, configs = generate("text")
    assert launch.ranks == 3
    assert configs[launch.sharded_model].backend == "tensorrtllm"
    assert launch.arguments == []
    assert parameters(configs["llm_engine"])["max_tokens_in_paged_kv_cache"] == "65536"  # 8 x 8192


def test_llava_has_room_for_its_tables_and_reuses_no_other_images_cache(generate):
    launch, configs = generate("llava")
    # 18,432 rows x 4096 x 2 bytes are 144 MiB. Twice that, and Triton's own 64.
    assert launch.arguments == [f"--cuda-memory-pool-byte-size=0:{352 << 20}"]
    assert parameters(configs["llm_engine"])["enable_kv_cache_reuse"] == "false"
    assert {tensor.name: tensor.dims for tensor in configs["m"].input}["image_input"] == [1, 3, 336, 336]
    assert {config.max_batch_size for name, config in configs.items() if name != "m"} == {32}


def test_a_bad_prompt_shares_no_batch_in_the_preprocessor(generate):
    _, configs = generate("vila")
    assert parameters(configs["llm_preprocessing"])["max_num_images"] == "4"
    assert not configs["llm_preprocessing"].HasField("dynamic_batching")


def test_the_llm_api_is_given_the_limits(generate, tmp_path):
    launch, _ = generate("llmapi")
    arguments = yaml.safe_load((tmp_path / "repository/llm_api/1/model.yaml").read_text())
    assert (tmp_path / arguments.pop("model") / "model.safetensors").is_file()
    assert (tmp_path / "repository/llm_api/1/helpers.py").is_file()
    assert launch.ranks == 1
    assert arguments == {
        "backend": "pytorch",
        "dtype": "bfloat16",
        "tensor_parallel_size": 3,
        "max_batch_size": 4,
        "max_input_len": 750,
        "max_seq_len": 1000,
        "max_num_tokens": 4000,
        "kv_cache_config": {"max_tokens": 4096},
        "triton_config": {"max_batch_size": 0, "decoupled": False},
    }


@pytest.fixture
def load_encoder(generate, tmp_path, monkeypatch):
    def load(kind, **environment):
        generate(kind)
        monkeypatch.setattr(os, "environ", os.environ | environment)
        monkeypatch.syspath_prepend(directory := tmp_path / "repository/llm_vision/1")
        return runpy.run_path(str(directory / "model.py"))["TritonPythonModel"]()

    yield load
    sys.modules.pop("stock_encoder", None)


@pytest.mark.parametrize("kind", ["llava", "vila"])
def test_the_encoder_is_imported_outside_tritons_mpi_job(load_encoder, kind):
    job = {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_RANK": "0"}
    seen = load_encoder(kind, **job, OPAL_PREFIX="/mpi").seen
    assert not job.keys() & seen.keys()
    assert seen["OPAL_PREFIX"] == "/mpi"


def test_each_request_gets_one_table_of_its_own_images(load_encoder):
    features = np.arange(6).reshape(3, 2, 1)  # three images of two tokens
    answers = load_encoder("vila").postprocess_output_tensors(features, ["a", "b"], [1, 1], [2, 1], [False] * 2, {})
    assert [(request, table.ravel().tolist()) for request, table in answers] == [("a", [0, 1, 2, 3]), ("b", [4, 5])]
