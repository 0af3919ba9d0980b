"""The stand-in driver's memory, as processes that know nothing of each other meet it."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from e2e.simulation import gpus, host

CONTEXT = 518
# Each line that it reads is an expression, whose value or error it prints.
SHELL = """
import ctypes, sys, pynvml
from simulation.inside import machine

def nvml_used(index=0):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index)).used >> 20

def cuda_free():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert not ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return free.value >> 20

def take(mib, ordinal=0):
    machine.visible_gpus()
    frees.append(machine.allocate(mib << 20, ordinal))
    return "taken"

frees = []
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except machine.CudaError as error:
        print(error, flush=True)
"""


class Process(subprocess.Popen):
    def __call__(self, expression):
        print(expression, file=self.stdin, flush=True)
        return self.stdout.readline().strip()


@pytest.fixture
def node(tmp_path):
    """Given cards, gives what starts a process on them."""
    with ExitStack() as stack:

        def with_cards(*cards):
            shared = os.environ | host.environment(tmp_path, gpus.Fixture(cards))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            return lambda **own: stack.enter_context(Process([sys.executable, "-c", SHELL], env=shared | own, **pipes))

        yield with_cards


def test_processes_use_a_gpu_up_and_a_killed_one_gives_its_share_back(node):
    start = node(gpus.l4().but(memory_mib=2000, used_memory_mib=100), gpus.l4())
    first, second, third = start(), start(), start()

    assert first("take(300), take(200)") == "('taken', 'taken')"
    assert third("nvml_used(0), nvml_used(1)") == str((100 + CONTEXT + 500, 0))
    left = 2000 - 100 - 500 - 2 * CONTEXT
    assert second(f"take({left + 1})") == "out of memory"
    assert second("cuda_free()") == str(left)
    assert second(f"take({left}), cuda_free()") == "('taken', 0)"
    assert third("take(1)") == "out of memory"  # not even a context
    assert third("take(1, ordinal=1)") == "taken"

    assert first("frees[0](), cuda_free()") == "(0, 300)"
    first.kill()
    first.wait()
    assert third("nvml_used()") == str(100 + CONTEXT + left)


def test_the_stand_ins_of_one_triton_share_its_context(node):
    start = node(gpus.l4())
    for server in "aab":
        assert (instance := start(NVIDIA_SIMULATION_PROCESS=server))("take(10)") == "taken"
    assert instance("nvml_used()") == str(2 * CONTEXT + 30)


def test_each_mig_slice_has_its_own_memory(node):
    card = gpus.a100_mig("1g.5gb", "1g.5gb")
    start = node(card)
    one, two = (device.uuid for device in card.mig_devices)
    answers = [start(CUDA_VISIBLE_DEVICES=uuid)("take(4000)") for uuid in (one, two, one)]
    assert answers == ["taken", "taken", "out of memory"]
