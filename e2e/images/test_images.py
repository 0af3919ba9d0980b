"""The images, with no cluster."""

import pytest

from e2e.cluster import toolchain
from e2e.cluster.image_builder import run_in
from e2e.images import product
from e2e.simulation import bases, gpus, libraries, node

pytestmark = pytest.mark.long


def test_a_nodes_driver_loads_in_the_images_whatever_compiler_the_host_has(tmp_path, monkeypatch):
    image, binary = bases.triton_image(), toolchain.binary

    def uncached(name, key, fill):
        (directory := tmp_path / name).mkdir()
        fill(directory)
        return directory

    monkeypatch.setattr(libraries, "cached", uncached)
    monkeypatch.setattr(toolchain, "binary", lambda name: "false" if name == "gcc" else binary(name))
    node.install(tmp_path / "node", gpus.Fixture((gpus.l4(), gpus.a100())))

    script = """
import ctypes, pathlib
ctypes.CDLL("/node/libcuda.so.1")
nvml, count = ctypes.CDLL("/node/libnvidia-ml.so.1"), ctypes.c_uint()
nvml.nvmlInitWithFlags(0), nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
pathlib.Path("/node/count").write_text(str(count.value))
"""
    environment = {gpus.PATH_VARIABLE: "/node/fixture/gpus.json"}
    run_in(image, {tmp_path / "node": "/node"}, environment, "python3", "-c", script)
    assert (tmp_path / "node/count").read_text() == "2"


@pytest.mark.parametrize("version", [bases.REISSUED_TENSORRT_VERSION, bases.OLD_TENSORRT_VERSION])
def test_the_builder_finds_bindings_that_pypi_numbers_otherwise(tmp_path, version):
    check = "/opt/enginefleet/bin/python -m enginefleet.engine.tensorrt.bindings >/job/said"
    run_in(product.build_next(version).builder, {tmp_path: "/job"}, {}, "sh", "-c", check)
    assert (tmp_path / "said").read_text() == f"TensorRT {version}\n"
