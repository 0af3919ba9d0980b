"""The build and verification children in the simulated TensorRT-LLM images, with the real Triton and no cluster."""

import codecs
import json
import shutil
from pathlib import Path

import pytest

from e2e.cluster.image_builder import run_in
from e2e.images import product
from e2e.models import checkpoints
from e2e.simulation import gpus, libraries
from e2e.simulation.inside_llm.llm import USAGE_REPORT
from e2e.simulation.llm_bases import ENGINE_VERSION, LLM_API_VERSION, tensorrt_version
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.engine.llm.checkpoint.directory import describe
from enginefleet.engine.task import Task

pytestmark = pytest.mark.long

BOTH = pytest.mark.parametrize("version", [ENGINE_VERSION, LLM_API_VERSION])


@pytest.fixture
def deliver(tmp_path):
    def deliver(source: Path, cards: list[gpus.Gpu], version: str = ENGINE_VERSION, misread=None, **llm) -> dict:
        """`misread` has settings that the converter gets wrong."""
        (job := tmp_path / "job").mkdir()
        runtime = Runtime(triton_image="", tensorrt_version=tensorrt_version(version), tensorrt_llm_version=version)
        revision = Revision(
            runtime_name="llm", runtime=runtime, source_digest="", checkpoint=describe(source), engine={"llm": llm}
        )
        # The converter would take this path for a VILA checkpoint's, if it ever saw it.
        task = Task(model="my.model", revision=revision, source=Path("/vila-source"))
        (job / "task.json").write_text(task.model_dump_json(by_alias=True))
        (job / "misread.json").write_text(json.dumps(misread or {}))
        gpus.Fixture(tuple(cards)).write(job / "gpus.json")
        shutil.copy(Path(__file__).with_name("deliver.py"), job)
        volumes = {job: "/job", source: f"{task.source}:ro", libraries.driver(libraries.for_images): "/driver:ro"}
        environment = {"LD_LIBRARY_PATH": "/driver", gpus.PATH_VARIABLE: "/job/gpus.json"}
        command, agents = ("/opt/enginefleet/bin/python", "/job/deliver.py"), ("CAP_SYS_ADMIN", "CAP_NET_ADMIN")
        run_in(product.build_llm(version).builder, volumes, environment, *command, capabilities=agents)
        print(log := (job / "log").read_text())
        return json.loads((job / "outcome.json").read_text()) | {"log": log}

    return deliver


@BOTH
def test_a_checkpoint_is_verified_to_its_limits(deliver, version, tmp_path):
    """The engine has SmolLM2's real weights."""
    source = checkpoints.smollm() if version == ENGINE_VERSION else checkpoints.narrow_smollm(tmp_path / "source")
    outcome = deliver(source, [gpus.l4()], version, max_batch_size=16, max_input_len=700)

    assert outcome["verified"]["measurements"]["comparedWith"].startswith("The original checkpoint")
    assert "Answered a prompt of 700 tokens" in outcome["log"]
    assert "Answered at batch 16" in outcome["log"]
    alone, full = outcome["verified"]["measurements"]["speed"]["curve"]
    assert (alone["inFlight"], full["inFlight"]) == (1, 16)
    assert alone["requestsPerSecond"] < full["requestsPerSecond"]
    assert gpus.l4().pass_milliseconds < alone["latencyMs"] < 1000 / alone["requestsPerSecond"] / 2
    assert USAGE_REPORT not in outcome["log"]
    assert outcome["answer"].startswith("a, a.")
    assert len(outcome["answer"]) > len("a, a.")
    assert outcome["runtime"] == {"tensorrt": tensorrt_version(version), "tensorrt_llm": version, "cuda_major": 13}


def test_an_engine_with_the_default_rope_base_is_refused(deliver, tmp_path):
    source = checkpoints.narrow_smollm(tmp_path / "source")
    outcome = deliver(source, [gpus.l4()], misread={"rope_theta": 10000.0}, max_input_len=700)

    assert outcome["reason"] == "AccuracyLoss"
    assert "not the reference's choice" in outcome["message"]


def test_the_pytorch_backend_is_refused_on_a_gpu_that_computes_wrongly(deliver, tmp_path):
    source, faulty = checkpoints.tiny_llama(tmp_path / "source"), gpus.l4().but(inference_error=0.1)
    assert deliver(source, [faulty], LLM_API_VERSION, max_input_len=700)["reason"] == "AccuracyLoss"


@BOTH
def test_two_gpus_share_a_model_whose_json_has_byte_order_marks(deliver, version, tmp_path):
    source = checkpoints.tiny_llama(tmp_path / "source")
    for path in source.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())

    outcome = deliver(source, [gpus.l4(), gpus.l4()], version, tensor_parallelism=2)

    assert outcome["answer"].count("word") == 5
    assert outcome["verified"]["repository"]["launch"]["ranks"] == (2 if version == ENGINE_VERSION else 1)


def test_llava_answers_a_full_batch_of_images(deliver, tmp_path):
    outcome = deliver(checkpoints.tiny_llava(tmp_path / "source"), [gpus.l4()], max_batch_size=32)

    assert "'max_prompt_embedding_table_size': 18432" in outcome["log"]
    assert "Answered at batch 32" in outcome["log"]


def test_vila_takes_four_images_a_request_on_two_gpus(deliver, tmp_path):
    source = checkpoints.tiny_vila(tmp_path / "source")
    outcome = deliver(source, [gpus.l4(), gpus.l4()], max_images_per_request=4, tensor_parallelism=2)

    assert "'max_prompt_embedding_table_size': 6272" in outcome["log"]
    assert "Answered at batch 8" in outcome["log"]


def test_an_engine_that_fails_above_batch_6_is_caught(deliver, tmp_path):
    faulty = gpus.l4().but(largest_working_batch=6)
    outcome = deliver(checkpoints.tiny_llava(tmp_path / "source"), [faulty], max_batch_size=32)

    assert outcome["reason"] == "ShapeOutsideProfile"
    assert "built for batch 32, it works at 6 and fails at 7" in outcome["message"]


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        (gpus.a100_vgpu(), "MemoryPoolsUnsupported"),
        (gpus.l4().but(build_fault="illegal-access"), "IllegalMemoryAccess"),
    ],
)
def test_the_cause_of_a_tools_failure_is_found_in_its_log(deliver, tmp_path, card, reason):
    assert deliver(checkpoints.tiny_llava(tmp_path / "source"), [card])["reason"] == reason
