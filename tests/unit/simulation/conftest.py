import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from e2e.simulation import gpus, host

# Each line that it reads is an expression, whose value or error it prints.
SHELL = """
import ctypes, sys, time, pynvml
from simulation.inside import machine, turns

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

def minors():
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return [pynvml.nvmlDeviceGetMinorNumber(handle) for handle in handles]

def passes(count, seconds, overlap=0):
    gpu, start = machine.visible_gpus()[0], time.monotonic()
    for _ in range(count):
        turns.take(gpu.uuid, seconds, overlap)
    return time.monotonic() - start

frees = []
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except machine.CudaError as error:
        print(error, flush=True)
"""


class Process(subprocess.Popen):
    def __call__(self, expression):
        self.ask(expression)
        return self.answer()

    def ask(self, expression):
        print(expression, file=self.stdin, flush=True)

    def answer(self):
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
