"""The launcher as the agent publishes it and a pod runs it: with no package installed, over a simulated driver."""

import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import zipfile
import zipimport
from pathlib import Path

import pytest

from e2e.simulation import bases, gpus, host, libraries
from enginefleet.agent.cache.disk import Scratch
from enginefleet.agent.cache.published import PublishedRevisions
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.api.problem import Problem
from enginefleet.api.termination import TerminationMessage
from enginefleet.engine.triton.repository import Launch
from enginefleet.serving.command import OPENAI_TRACES_FLAG, triton_command
from enginefleet.serving.launcher import LAUNCHER_FILE

RTX_3090, RTX_4090, SLICED = gpus.rtx_3090(), gpus.rtx_4090(), gpus.a100_mig("1g.5gb")
PAIR = [gpus.a100(), gpus.a100()]
ENGINES = {"rtx-3090": RTX_3090, "rtx-4090": RTX_4090, "slice": SLICED.devices()[0], "pair": PAIR[0]}
PLAN = "model/1/model.plan"
# A launcher that fails writes here, which outside a pod is none of the test's business.
_IN_A_POD = """
import pathlib, runpy, sys
sys.argv.pop(0)
sys.path.insert(0, sys.argv[0])
from enginefleet.serving import launcher
launcher._TERMINATION_LOG = pathlib.Path("termination-log")
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def revision(tmp_path) -> Path:
    published = PublishedRevisions(tmp_path / "revisions", Scratch(tmp_path / "scratch"))
    for name, gpu in ENGINES.items():
        (tmp_path / name).write_text(name)
        repository = {"engine_files": {PLAN: name}, "launch": {"environment": {"ENGINE": name}}}
        manifest = EngineManifest(
            **dict.fromkeys(("revision", "driver_version", "owner", "source_key", "engine_key", "origin"), "r"),
            gpu_class=name,
            sm=gpu.sm,
            tensorrt_version=bases.TENSORRT_VERSION,
            verified_gpus=[gpu.uuid for gpu in (PAIR if name == "pair" else [gpu])],
            gpu_count=2 if name == "pair" else 1,
            checksums={f"repository/{PLAN}": hashlib.sha256(name.encode()).hexdigest()},
            build_seconds=1,
            verified_at="2026-01-01T00:00:00Z",
            verified={"repository": repository, "interface": {"inputs": [], "outputs": []}, "measurements": {}},
        )
        published.publish(manifest, tmp_path, tmp_path, [])
    return tmp_path / "revisions/r"


@pytest.fixture
def launch(tmp_path, revision):
    def start(
        *given,
        triton='echo "triton $*"; echo "$ENGINE $PWD"',
        version=bases.TENSORRT_VERSION,
        driver="595.58.03",
        flag="--exit-timeout-secs=5",
        **env,
    ) -> subprocess.Popen[str]:
        (tmp_path / "tritonserver").write_text(f"#!/bin/sh\n{triton}\n")
        (tmp_path / "tritonserver").chmod(0o755)
        variables = host.environment(tmp_path, gpus.Fixture(given, driver), version)
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _IN_A_POD, revision / LAUNCHER_FILE, flag],
            cwd=tmp_path,
            env=variables | env | {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


@pytest.fixture
def refusal(launch, tmp_path):
    """The reason that the operator would read from the pod's status."""

    def reason(*given, **image) -> str:
        launcher = launch(*given, **image)
        assert "triton --" not in launcher.communicate()[0]
        assert launcher.returncode == 1
        words, rest = TerminationMessage.split((tmp_path / "termination-log").read_text())
        problem = words.problem or Problem.from_log(rest, words.stage, words.scope)
        assert problem.stage == "Load"
        assert problem.evidence
        return f"{problem.reason} of the {problem.scope}"

    return reason


@pytest.mark.parametrize(("card", "name"), [(RTX_3090, "rtx-3090"), (RTX_4090, "rtx-4090"), (SLICED, "slice")])
def test_triton_gets_the_engine_of_the_gpu_that_the_pod_was_given(launch, revision, card, name):
    launcher = launch(card)
    assert re.sub(r" --\w+-restricted-\S+", "", launcher.communicate()[0]).splitlines() == [
        f"GPU class: {name}",
        "triton --model-repository=repository --disable-auto-complete-config --exit-timeout-secs=5",
        f"{name} {revision}/engines/{name}",
    ]
    assert launcher.returncode == 0


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ([], "DriverNotVisible of the Node"),
        ([gpus.t4()], "EngineWrongSM of the GPU"),
        ([gpus.l4()], "EngineNotVerified of the GPU"),
        ([gpus.rtx_4090()], "EngineNotVerified of the GPU"),
        ([RTX_4090, gpus.rtx_4090()], "EngineNotVerified of the GPU"),
        ([RTX_3090, RTX_4090], "MixedGPUs of the Node"),
        ([PAIR[0], RTX_4090], "MixedGPUs of the Node"),
        (PAIR[:1], "TooFewGPUs of the Node"),
    ],
    ids=["none", "other-sm", "same-sm", "swapped-card", "one-of-two", "mixed", "mixed-pair", "half-a-pair"],
)
def test_it_never_falls_back_to_another_gpus_plan(refusal, given, reason):
    assert refusal(*given) == reason


@pytest.mark.parametrize("version", ["10.16.1.12", "11.4.0.106"])
def test_another_tensorrt_is_refused(refusal, version):
    assert refusal(RTX_4090, version=version) == "EngineVersionMismatch of the Model"


@pytest.mark.parametrize("damage", [Path.unlink, lambda plan: plan.write_text("rtx-4091")], ids=["gone", "changed"])
def test_a_damaged_plan_is_refused(refusal, revision, damage):
    damage(revision / "engines/rtx-4090/repository/model/1/model.plan")
    assert refusal(RTX_4090) == "EngineCorrupt of the Node"


def test_triton_does_not_start_before_the_last_file_is_checked(refusal, revision):
    path = revision / "engines/rtx-4090/manifest.json"
    manifest = json.loads(path.read_text())
    with (path.parent / "large").open("wb") as large:
        large.truncate(50 << 20)
    manifest["checksums"]["large"] = "0" * 64
    path.write_text(json.dumps(manifest))
    assert refusal(RTX_4090) == "EngineCorrupt of the Node"


def test_a_pod_runs_bytecode_if_it_is_for_its_python_and_else_the_source(revision, tmp_path):
    def loaded_from(archive):
        return Path(zipimport.zipimporter(f"{archive}/enginefleet/serving").get_filename("launcher")).name

    with zipfile.ZipFile(revision / LAUNCHER_FILE) as ours, zipfile.ZipFile(tmp_path / "other.pyz", "w") as other:
        for name in ours.namelist():
            other.writestr(name, b"\0\0" + ours.read(name)[2:] if name.endswith(".pyc") else ours.read(name))
    assert loaded_from(revision / LAUNCHER_FILE) == "launcher.pyc"
    assert loaded_from(tmp_path / "other.pyz") == "launcher.py"


def test_tritons_first_error_outlives_a_long_log(launch, tmp_path):
    cause = "E1225 10:00:00.0 1 logging.cc:40] Error Code 2: OutOfMemory (Requested size was 1024 bytes.)"
    launcher = launch(RTX_4090, triton=f"(echo '{cause}'; seq 5000) >&2; exit 3")
    assert launcher.communicate()[0].endswith("5000\n")
    assert launcher.returncode == 3
    words = TerminationMessage(stage="Load", gpu_class="rtx-4090")
    assert TerminationMessage.split((tmp_path / "termination-log").read_text()) == (words, cause)


def test_an_abort_with_no_error_leaves_the_last_lines_as_evidence(launch, tmp_path):
    launch(RTX_4090, triton="(seq 50; echo 'free(): invalid pointer') >&2; kill -ABRT $$").communicate()
    _, lines = TerminationMessage.split((tmp_path / "termination-log").read_text())
    assert lines.splitlines() == ["49", "50", "free(): invalid pointer"]


def test_a_process_that_triton_leaves_behind_does_not_keep_the_pod_up(launch, tmp_path):
    """The Python backend's processes stay behind until their dead parent has been waited for."""
    with launch(RTX_4090, triton="(while [ ! -e $0.end ]; do sleep 0.1; done) & echo error >&2; exit 3") as launcher:
        try:
            assert launcher.wait(20) == 3
        finally:
            (tmp_path / "tritonserver.end").touch()
    assert (tmp_path / "termination-log").read_text().endswith("error")


def test_a_flood_of_errors_leaves_the_first_line_whole(launch, tmp_path):
    launch(RTX_4090, triton="yes error $(printf %0500d 0) | head -n 100 >&2; exit 3").communicate()
    message = (tmp_path / "termination-log").read_text()
    assert TerminationMessage.split(message)[0].gpu_class == "rtx-4090"
    assert len(message) == 4000


def test_a_gpu_that_the_models_env_hides_is_the_models_fault(refusal):
    assert refusal(RTX_4090, CUDA_VISIBLE_DEVICES="GPU-none") == "DriverNotVisible of the Model"


def test_a_damaged_manifest_is_refused(refusal, revision):
    (revision / "engines/rtx-4090/manifest.json").write_text("{")
    assert refusal(RTX_4090) == "EngineCorrupt of the Node"


def test_a_stop_reaches_triton_which_may_finish(launch):
    launcher = launch(RTX_4090, triton="trap 'echo drained; exit 0' TERM; echo up >&2; while sleep 0.02; do :; done")
    assert [launcher.stdout.readline() for _ in range(2)][-1] == "up\n"
    launcher.send_signal(signal.SIGTERM)
    assert launcher.communicate()[0] == "drained\n"
    assert launcher.returncode == 0


@pytest.mark.parametrize(("address", "flags"), [("10.0.0.1", 0), ("fd00::1", 3)])
def test_triton_listens_on_the_family_of_the_pods_address(launch, address, flags):
    assert launch(RTX_4090, POD_IP=address).communicate()[0].count("[::]") == flags


def test_the_images_own_cuda_is_used_only_where_it_starts(launch, tmp_path):
    libraries.write_forward_compatibility(tmp_path / "compat")

    def is_used(card, driver):
        image = {"triton": "echo $LD_LIBRARY_PATH", "_CUDA_COMPAT_PATH": str(tmp_path / "compat")}
        search_path = launch(card, driver=driver, **image).communicate()[0].splitlines()[-1]
        assert str(libraries.driver()) in search_path
        return search_path.startswith(f"{tmp_path}/compat/lib.real:")

    assert is_used(SLICED, "570.172.08")
    assert not is_used(SLICED, "595.58.03")
    assert not is_used(RTX_4090, "570.172.08")


def test_plugins_are_passed_as_the_backend_takes_them():
    assert "--backend-config=tensorrt,plugins=a.so;b.so" in triton_command(Launch().to_json(), ["a.so", "b.so"], [])


def test_each_start_closes_tritons_controls_with_a_new_key_that_the_log_does_not_show(launch, tmp_path):
    logs = [launch(RTX_4090, triton='echo "$*" >>"$0.flags"').communicate()[0] for _ in range(2)]
    keys = set(re.findall(r"-restricted-\S+=(\w{64})\b", (tmp_path / "tritonserver.flags").read_text()))
    assert len(keys) == 2
    assert not any(key in log for key in keys for log in logs)


def entry(source, message, level="E"):
    return f'{level}1231 10:00:00.000000 7 {source}:40] "{message}"'


STARTED = entry("http_server.cc", "Started HTTPService at 0.0.0.0:8000", "I")
ILLEGAL = "an illegal memory access was encountered"
ENQUEUE = "IExecutionContext::enqueueV3: Error Code 1:"
PYTHON = "Failed to process the request(s) for model 'm_0', message:"
LIVES_ON = "while sleep 0.05; do :; done"


def says(*lines):
    """Imitates Triton, which writes what is merely information to its standard output."""
    return "".join(f"echo {shlex.quote(line)} >&{1 if line[0] == 'I' else 2}; " for line in lines)


def cause_in(tmp_path):
    words, rest = TerminationMessage.split((tmp_path / "termination-log").read_text())
    return words.problem or Problem.from_log(rest, words.stage, words.scope)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (entry("instance_state.cc", f"elapsed failed: {ILLEGAL}", "I"), "IllegalMemoryAccess"),
        (entry("logging.cc", f"{ENQUEUE} Cuda Runtime (misaligned address)"), "IllegalMemoryAccess"),
        (entry("logging.cc", f"{ENQUEUE} Myelin (CUDA error 719 launching __myl_Add kernel.)"), "IllegalMemoryAccess"),
        (entry("logging.cc", f"{ENQUEUE} Cuda Runtime (uncorrectable ECC error encountered)"), "GPUXid"),
        (entry("logging.cc", f"{ENQUEUE} Cask (Cask convolution execution)"), "KernelLaunchFailed"),
        (
            entry("pb_stub.cc", f"{PYTHON} RuntimeError: CUDA error: device-side assert triggered"),
            "IllegalMemoryAccess",
        ),
        (
            f"2026-12-31 10:00:00.1 [E:onnxruntime:log, cuda_call.cc:1 CudaCall] CUDA failure 700: {ILLEGAL}",
            "IllegalMemoryAccess",
        ),
        (f"[TensorRT-LLM][ERROR] CUDA runtime error in cudaEventSynchronize(get()): {ILLEGAL}", "IllegalMemoryAccess"),
    ],
)
def test_a_server_that_outlives_a_sticky_cuda_error_is_stopped(launch, tmp_path, line, reason):
    with launch(RTX_4090, triton=f"trap 'exit 0' TERM; {says(STARTED, line)} {LIVES_ON}") as launcher:
        try:
            assert launcher.wait(20) != 0
        finally:
            launcher.terminate()
    cause = cause_in(tmp_path)
    assert cause.reason == reason
    assert cause.transient
    assert cause.evidence == [line]


@pytest.mark.long
def test_a_server_that_hangs_as_it_stops_after_such_an_error_is_killed(launch, tmp_path):
    fault = says(STARTED, entry("logging.cc", f"{ENQUEUE} Cuda Runtime ({ILLEGAL})"))
    assert launch(RTX_4090, triton=f"trap '' TERM; {fault} {LIVES_ON}").wait(20) != 0
    assert cause_in(tmp_path).reason == "IllegalMemoryAccess"


def test_neither_a_clients_text_nor_a_transient_error_stops_the_server(launch, tmp_path):
    lines = says(
        entry("pb_stub.cc", f"{PYTHON} ValueError: cannot parse 'RuntimeError: CUDA error: {ILLEGAL}'"),
        entry("http_server.cc", f"unexpected inference input '{ILLEGAL}'"),
        entry("model.py", f"prompt: why do I get {ILLEGAL}?", "I"),
        entry("logging.cc", f"{ENQUEUE} Cuda Runtime (out of memory)"),
        entry("logging.cc", f"{ENQUEUE} Myelin (Cannot reshape 700 values)"),
    )
    launcher = launch(RTX_4090, triton=f"{says(STARTED)} {lines} sleep 0.5; echo served")
    assert launcher.communicate()[0].splitlines()[-1] == "served"
    assert launcher.returncode == 0


def test_refused_requests_do_not_hide_the_cause_of_a_later_crash(launch, tmp_path):
    refused = says(
        entry("instance_state.cc", "failed to find any Optimization Profile among [0] to support the requested"),
        entry("instance_state.cc", "error setting the binding dimension"),
    )
    flood = f"for n in $(seq 200); do {refused} done;"
    cause = says("terminate called after throwing an instance of 'c10::Error'", "  what():  CUDA error: out of memory")
    launch(RTX_4090, triton=f"{says(STARTED)} sleep 0.2; {flood} {cause} {flood} kill -ABRT $$").communicate()
    assert cause_in(tmp_path).reason == "GPUOutOfMemory"


def test_tensorrt_llm_reports_no_usage_unless_the_model_asks_for_it(launch):
    def setting(**env):
        return launch(RTX_4090, triton="echo $TRTLLM_NO_USAGE_STATS", **env).communicate()[0].split()[-1]

    assert setting() == "1"
    assert setting(TRTLLM_NO_USAGE_STATS="0") == "0"


def test_a_collector_that_is_down_neither_floods_the_log_nor_is_blamed_for_a_crash(launch, tmp_path):
    source = "File: /tmp/tritonbuild/opentelemetry-cpp/exporter.cc:200"
    dropped = says(f"[Warning] {source} BatchSpanProcessor queue is full - dropping span.")
    refused = says(f"[Error] {source} [OTLP HTTP Client] Session state: connection failed.Couldn't resolve host name")
    cause = says("terminate called after throwing an instance of 'c10::Error'", "  what():  CUDA error: out of memory")
    flood = f"for n in $(seq 50); do {dropped} {refused} done;"
    log = launch(RTX_4090, triton=f"{says(STARTED)} sleep 0.2; {cause} {flood} kill -ABRT $$").communicate()[0]
    assert (log.count("dropping span"), log.count("connection failed")) == (1, 50)
    assert cause_in(tmp_path).reason == "GPUOutOfMemory"


def test_traces_that_the_image_cannot_send_are_a_named_failure(launch, refusal, tmp_path):
    (tmp_path / "python3").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    (tmp_path / "python3").chmod(0o755)
    image = {"flag": f"{OPENAI_TRACES_FLAG}=http://127.0.0.1/v1/traces", "PYTHONPATH": str(tmp_path / "site")}
    assert refusal(RTX_4090, **image) == "TracingUnavailable of the Model"
    for package in ("sdk/trace", "exporter/otlp/proto/http/trace_exporter"):
        (tmp_path / "site/opentelemetry" / package).mkdir(parents=True)
    assert OPENAI_TRACES_FLAG in launch(RTX_4090, **image).communicate()[0]
