"""The product against NVIDIA's real Python bindings, loaded over a libnvinfer that does nothing."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import enginefleet
from e2e.cluster import toolchain
from e2e.cluster.shell import cached, digest, run
from e2e.simulation import libraries, packages
from enginefleet.engine.onnx.graph.loading import _SERVABLE_TYPES
from tests.contract.usage import Usage

PACKAGE = Path(enginefleet.__file__).parent
COMPILER = (PACKAGE / "engine/tensorrt/compiler.py").read_text()
_ENTRY_POINTS = (
    *("createInferBuilder_INTERNAL", "createInferRefitter_INTERNAL", "createInferRuntime_INTERNAL"),
    *("createNvOnnxParser_INTERNAL", "createNvOnnxParserRefitter_INTERNAL", "getNvOnnxParserVersion"),
    *("getBuilderPluginRegistry", "getPluginRegistry", "initLibNvInferPlugins"),
)


@pytest.fixture(scope="module", params=["10.16.1.11", "11.4.0.106"])
def version(request) -> str:
    return request.param


def image(version: str, library_version: str) -> dict[str, str]:
    """As in the builder image: the bindings' wheel alone, and TensorRT's libraries on the system's path."""
    wheel = f"tensorrt-cu13-bindings=={version}"
    site = cached("real-bindings", digest(sys.version, wheel), lambda to: packages.install(to, [wheel], False))

    def fill(directory: Path) -> None:
        libraries.write_libnvinfer(directory, library_version)
        source = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in _ENTRY_POINTS)
        for name in ("nvinfer_plugin", "nvonnxparser"):
            target = directory / f"lib{name}.so.{library_version.split('.')[0]}"
            run(toolchain.binary("gcc"), "-shared", "-fPIC", "-xc", "-", "-o", target, input=source)

    system = cached("empty-tensorrt", digest(library_version, libraries.SOURCES, *_ENTRY_POINTS), fill)
    return os.environ | {"PYTHONPATH": str(site), "LD_LIBRARY_PATH": str(system)}


@pytest.fixture(scope="module")
def api(version) -> dict:
    return json.loads(run(sys.executable, Path(__file__).with_name("describe.py"), env=image(version, version)))


def test_every_use_of_tensorrt_in_the_product_fits_the_bindings(api):
    sources = [path.read_text() for path in PACKAGE.rglob("*.py")]
    usages = [Usage(source, api) for source in sources if re.search(r"(import|from) tensorrt", source)]

    assert set().union(*(usage.faults for usage in usages)) == set()
    # The ends of the longest chains, which prove that the trail was not lost.
    assert set().union(*(usage.used for usage in usages)) >= {
        *("module.__version__", "Severity.name", "DataType.name", "ITensor.is_shape_tensor"),
        *("IOptimizationProfile.set_shape", "ITimingCache.serialize", "IProgressMonitor.phase_finish"),
        *("LayerType.name", "IAttention.decomposable"),
    }


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("trt.Builder(", "trt.Bilder(", "module.Bilder does not exist"),
        ("BuilderFlag.TF32", "BuilderFlag.TF16", "BuilderFlag.TF16 does not exist"),
        ("BuilderFlag.TF32", "MemoryPoolType.WORKSPACE", "IBuilderConfig.clear_flag does not take"),
        ("ignore_mismatch=", "ignore_mismatches=", "IBuilderConfig.set_timing_cache does not take"),
        ("shapes.opt, ", "", "IOptimizationProfile.set_shape does not take"),
        ("OnnxParser(network, logger)", "OnnxParser(logger, network)", "OnnxParser.__init__ does not take"),
        ("config.builder_optimization_level", "config.num_optimization_profiles", "profiles is read-only"),
        ("tensor.dtype", "tensor.type", "ITensor.type does not exist"),
        ("trt.IAttentionInputLayer", "trt.IAttention", "IAttention is no ILayer"),
        ("layer.__class__ = trt.IAttentionInputLayer", "pass", "ILayer.attention does not exist"),
        ("def phase_finish", "def phase_end", "IProgressMonitor.phase_end does not exist"),
        (", step: int", "", "IProgressMonitor.step_complete is called with"),
        ("_configure(builder,", "_configure([builder][0],", "cannot tell what _configure is given"),
    ],
)
def test_a_mistake_would_be_caught(api, right, wrong, fault):
    assert any(fault in found for found in Usage(COMPILER.replace(right, wrong), api).faults)


def test_the_layer_type_that_the_product_knows_by_name(api):
    (name,) = re.findall(r'layer.type.name == "(\w+)"', COMPILER)
    assert name in api["LayerType"]["members"]


def test_the_two_versions_are_told_apart(api, version):
    weakly_typed = Usage(COMPILER.replace("BuilderFlag.TF32", "BuilderFlag.FP16"), api)
    assert bool(weakly_typed.faults) == version.startswith("11.")


def test_the_names_that_the_product_reads_at_run_time(version):
    script = """
import json, types, tensorrt_bindings as trt
from enginefleet.engine.tensorrt import compiler
kinds = trt.DataType.__members__.values()
tensors = [types.SimpleNamespace(name="x", dtype=kind, shape=trt.Dims([-1, 2])) for kind in kinds]
print(json.dumps({tensor.datatype: tensor.shape for tensor in map(compiler._tensor, tensors)}))
compiler._Progress(print)
for name in ("INTERNAL_ERROR", "ERROR", "WARNING", "INFO", "VERBOSE"):
    compiler._Logger().log(getattr(trt.ILogger.Severity, name), name)
"""
    shapes, *log = run(sys.executable, "-c", script, env=image(version, version)).splitlines()
    assert json.loads(shapes).items() >= {name: [-1, 2] for name in _SERVABLE_TYPES.values()}.items()
    assert log == ["[TRT] [E] INTERNAL_ERROR", "[TRT] [E] ERROR", "[TRT] [W] WARNING", "[TRT] [I] INFO"]


@pytest.mark.parametrize(
    ("library", "status", "words"),
    [
        ("{version}", 0, "TensorRT {version}"),
        ("{major}.0.0.1", 1, "the TensorRT bindings are {version}, but this image's libnvinfer is {major}.0.0.1"),
        ("9.0.0.1", 1, "the TensorRT bindings do not load over this image's libnvinfer"),
    ],
    ids=["same", "other-minor", "other-major"],
)
def test_the_builder_images_check(version, library, status, words):
    names = {"version": version, "major": version.split(".")[0]}
    command = [sys.executable, "-m", "enginefleet.engine.tensorrt.bindings"]
    done = subprocess.run(command, env=image(version, library.format(**names)), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert words.format(**names) in done.stdout + done.stderr, done.stderr
