"""A real CUDA fault ends only the sandboxed subprocess."""

import ctypes

import pytest

from enginefleet.agent.gpus.inventory import GpuDiscovery
from enginefleet.api.revision import Revision
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import Task
from enginefleet.serving.cuda_errors import sticky_error
from tests.gpu import kernels
from tests.gpu.steps import run_step


@pytest.mark.parametrize(
    ("fault", "reason", "proof"),
    [
        ("illegal_access", Reason.ILLEGAL_MEMORY_ACCESS, "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("out_of_memory", Reason.GPU_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_a_fault_is_diagnosed_and_the_gpu_works_after_it(fault, reason, proof, sandbox, workspace, runtime, gpu):
    if fault == "illegal_access" and not kernels.can_run():
        pytest.skip("needs a driver that runs kernels")
    revision = Revision(runtime_name="default", runtime=runtime, source_digest="none")
    task = Task(model=fault, revision=revision, source=workspace)
    work = workspace / "work"
    work.mkdir()
    kernels.healthy()  # so that this process holds a context while the child faults

    with pytest.raises(Failure) as raised:
        run_step(sandbox, "kernels", task, work)

    print(raised.value)
    assert raised.value.reason is reason
    assert proof in raised.value.evidence[0]
    assert raised.value.reason.transient
    kernels.healthy()
    run_step(sandbox, "kernels", task.replace(model="healthy"), work)
    assert sandbox.log.read_text().endswith("done\n")
    assert gpu in GpuDiscovery(runtime).inventory(0).gpus


def test_the_launcher_knows_the_drivers_words_for_each_error_that_ends_a_context():
    if not kernels.can_run():
        pytest.skip("needs a driver that runs kernels")
    driver, text = ctypes.CDLL("libcuda.so.1"), ctypes.c_char_p()
    sticky = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810}
    known = {
        code
        for code in range(1000)
        if not driver.cuGetErrorString(code, ctypes.byref(text))
        and sticky_error(f'I1231 10:00:00.0 7 instance_state.cc:1] "elapsed failed: {text.value.decode()}"')
    }
    assert known == {code for code in sticky if not driver.cuGetErrorString(code, ctypes.byref(text))}
