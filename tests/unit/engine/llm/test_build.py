"""The build runs the right commands. docs/project/development.md names upstream's source for the flags."""

import json
import shlex
import shutil
import sys

import pytest

from e2e.cluster.shell import REPOSITORY
from e2e.models.checkpoints import tiny_llama
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.diagnosis import Reason
from enginefleet.engine.llm import image
from enginefleet.engine.llm.build import build
from enginefleet.engine.llm.build_commands import build_commands
from enginefleet.engine.llm.checkpoint.files import list_files, read_json
from enginefleet.engine.task import Task
from enginefleet.engine.triton.repository import Launch
from enginefleet.serving.command import triton_command
from tests.unit.engine.llm.configs import GPT2, LLAVA, SMOLLM, VILA, described, limits, refusal, write_json

CORE = "python3 /app/examples/models/core"


def commands(config, **options) -> list[str]:
    return [shlex.join(step.command) for step in build_commands(config["model_type"], limits(config, **options))]


def task(source, **runtime) -> Task:
    runtime = Runtime(triton_image="t", **runtime)
    revision = Revision(runtime_name="r", runtime=runtime, source_digest="", checkpoint=described(SMOLLM))
    return Task(model="m", revision=revision, source=source)


def test_llava_at_batch_32():
    assert commands(LLAVA, max_batch_size=32, max_input_len=2048, max_seq_len=2560) == [
        f"{CORE}/multimodal/build_multimodal_engine.py --model_type llava --model_path llava"
        " --output_dir engine/vision --max_batch_size 32",
        f"{CORE}/llama/convert_checkpoint.py --model_dir llava --output_dir converted --dtype float16 --tp_size 1",
        "trtllm-build --checkpoint_dir converted --output_dir engine/language --gemm_plugin auto --max_batch_size 32"
        " --max_input_len 2048 --max_seq_len 2560 --max_num_tokens 8192 --max_multimodal_len 18432"
        " --input_timing_cache timing.cache --output_timing_cache timing.cache",
    ]


def test_vila_with_four_images_on_two_gpus():
    encode, convert, compile_ = commands(VILA, max_images_per_request=4, tensor_parallelism=2)
    assert encode.endswith(
        "--model_type vila --model_path checkpoint --output_dir engine/vision --max_batch_size 32 --vila_path /opt/VILA"
    )
    assert convert.endswith("--model_dir checkpoint/llm --output_dir converted --dtype float16 --tp_size 2")
    assert " --max_multimodal_len 6272 " in compile_


@pytest.mark.parametrize(
    ("config", "converter", "ending"),
    [
        (SMOLLM, "llama", "bfloat16 --tp_size 1"),
        (SMOLLM | {"model_type": "mistral"}, "llama", "bfloat16 --tp_size 1"),
        (SMOLLM | {"model_type": "qwen2"}, "qwen", "bfloat16 --tp_size 1"),
        (SMOLLM | {"model_type": "qwen3"}, "qwen", "bfloat16 --tp_size 1"),
        (GPT2, "gpt", "float16 --tp_size 1 --gpt_variant gpt2"),
    ],
)
def test_a_text_model_has_its_familys_converter_and_no_prompt_table(config, converter, ending):
    convert, compile_ = commands(config)
    flags = f"--model_dir checkpoint --output_dir converted --dtype {ending}"
    assert convert == f"{CORE}/{converter}/convert_checkpoint.py {flags}"
    assert " --max_multimodal_len 0 " in compile_


def test_only_the_first_rank_loads_the_ensemble_and_gets_the_pool():
    launch = Launch(ranks=4, sharded_model="llm_engine", arguments=["--cuda-memory-pool-byte-size=0:1"])
    command = triton_command(launch.to_json(), [], ["--grpc-port=1"])
    restrictions = " ".join(flag for flag in dict.fromkeys(command) if "-restricted-" in flag)
    triton = f"tritonserver --model-repository=repository --disable-auto-complete-config {restrictions}"
    assert " ".join(command) == (
        "mpirun --allow-run-as-root --oversubscribe --bind-to none"
        f" -n 1 {triton} --grpc-port=1 --cuda-memory-pool-byte-size=0:1"
        f" : -n 3 {triton} --model-control-mode=explicit --load-model=llm_engine --grpc-port=1"
    )


def test_the_llm_api_has_nothing_to_compile(tmp_path):
    (work := tmp_path / "work").mkdir()
    build(task(tiny_llama(tmp_path / "source"), tensorrt_llm_version="1.3.0"), work)
    assert list_files(work) == ["engine/built.json"]


@pytest.mark.parametrize(("partial", "bases"), [({}, [500000]), ({"partial_rotary_factor": 0.5}, [])])
def test_a_revision_stored_by_0_1_0_is_rebuilt_from_its_files(tmp_path, monkeypatch, partial, bases):
    """Its stored description does not name a setting that an engine would lose."""
    stored = REPOSITORY / "tests/stored/0.1.0/tensorrt-llm"
    revision = json.loads((stored / "inferencemodel.json").read_text())["status"]["history"]["deployed"]["revision"]
    source = shutil.copytree(next(stored.glob("cache/sources/*/*/config.json")).parent, tmp_path / "source")
    write_json(
        source / "config.json", read_json(source, "config.json") | {"rope_parameters": {"rope_theta": 5e5} | partial}
    )
    converted = []

    def run(command, directory):
        if "--model_dir" in command:
            converted.append(read_json(directory / command[command.index("--model_dir") + 1], "config.json"))
            (directory / "converted").mkdir()

    monkeypatch.setattr(image, "run", run)
    monkeypatch.setattr(image, "require", lambda *_: None)
    build(Task(model="m", revision=revision, source=source), tmp_path)
    assert [config["rope_theta"] for config in converted] == bases


def test_an_image_without_the_converter_is_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(image, "EXAMPLES", tmp_path / "absent")
    order = task(tiny_llama(tmp_path / "source"), tensorrt_llm_version="1.2.1", tensorrt_version="10.14.1.48")
    reason, message = refusal(build, order, tmp_path)
    assert reason is Reason.RUNTIME_BROKEN
    assert "absent/llama/convert_checkpoint.py" in message


def test_a_missing_killed_or_failing_tool_is_reported(tmp_path):
    assert refusal(image.run, [str(tmp_path / "absent")], tmp_path)[0] is Reason.RUNTIME_BROKEN
    killed = [sys.executable, "-c", "import signal; signal.raise_signal(9)"]
    assert refusal(image.run, killed, tmp_path)[0] is Reason.HOST_OUT_OF_MEMORY
    with pytest.raises(image.ToolError, match="exited with status 3"):
        image.run([sys.executable, "-c", "raise SystemExit(3)"], tmp_path)
