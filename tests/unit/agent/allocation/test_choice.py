import pytest

from enginefleet.agent.allocation.choice import GpuAllocations, GpuMemoryBudget, ReserveGpus, UseGpus, choose_gpu
from enginefleet.agent.assigned import EngineWait
from tests.unit.agent.builders import order

BOTH = GpuAllocations(serving={"a", "b"})
CASES = {
    "a free GPU is reserved first": ({}, ReserveGpus(1)),
    "a holder landed on another class": ({"allocations": GpuAllocations(held={"z"}, holder_pods=1)}, ReserveGpus(2)),
    "the held GPU is used": ({"allocations": GpuAllocations(held={"b"}, holder_pods=1)}, UseGpus(("b",))),
    "no holder came": ({"may_reserve": False}, UseGpus(("a",))),
    "free before serving": ({"allocations": GpuAllocations(serving={"a"}), "may_reserve": False}, UseGpus(("b",))),
    "sharing stays within free memory": ({"allocations": BOTH, "free": (2, 4)}, UseGpus(("b",), 3072, True, 4 << 30)),
    "a pod keeps what it may yet need": (
        {"allocations": BOTH, "free": (9, 9), "budget": GpuMemoryBudget({"a": 9 << 30, "b": 6 << 30})},
        UseGpus(("b",), 2560, True, 3584 << 20),
    ),
    "what a pod has taken already counts once": (
        {"allocations": BOTH, "free": (0, 3.5), "budget": GpuMemoryBudget({"b": 6 << 30})},
        UseGpus(("b",), 2560, True, 3584 << 20),
    ),
    "a stranger's memory is not the pod's": (
        {"allocations": BOTH, "free": (0, 6.5), "budget": GpuMemoryBudget({"b": 6 << 30}, unknown_gpus={"b"})},
        "WaitingForGpuMemory",
    ),
    "a known need is waited for": (
        {"allocations": BOTH, "budget": GpuMemoryBudget(known_need_bytes=11 << 30)},
        "WaitingForGpuMemory",
    ),
    "an idle GPU may try whatever is known": ({"budget": GpuMemoryBudget(known_need_bytes=11 << 30)}, ReserveGpus(1)),
    "sharing is forbidden": ({"allocations": BOTH, "share_gpu": False}, "WaitingForGpu"),
    "too little memory": ({"free": (2, 2), "source_bytes": 1 << 30}, "GPUOutOfMemory"),
    "an idle GPU may try a model of any size": ({"source_bytes": 1 << 40}, ReserveGpus(1)),
    "another GPU after a fault": ({"allocations": None, "failed_on": "a"}, UseGpus(("b",))),
    "the same GPU if it is the only one": ({"allocations": None, "failed_on": "a", "building": "b"}, UseGpus(("a",))),
    "other runtimes have both": ({"building": "ab"}, "WaitingForGpu"),
    "without a kubelet, memory tells": ({"allocations": None, "free": (5, 5), "share_gpu": False}, "WaitingForGpu"),
    "two GPUs are reserved at once": ({"gpus": 2}, ReserveGpus(2)),
    "one of two is held": ({"gpus": 2, "allocations": GpuAllocations(held={"b"}, holder_pods=1)}, ReserveGpus(2)),
    "both are held": ({"gpus": 2, "allocations": GpuAllocations(held={"a", "b"}, holder_pods=2)}, UseGpus(("a", "b"))),
    "one of two is building": ({"gpus": 2, "building": "a"}, "WaitingForGpu"),
}


def choose(allocations=GpuAllocations(), free=(10, 10), building="", failed_on="", may_reserve=True, **fields):  # noqa: B008
    budget = fields.pop("budget", GpuMemoryBudget())
    free_bytes = {uuid: int(gib * 2**30) for uuid, gib in zip("ab", free, strict=True)}
    choice = choose_gpu(order(**fields), allocations, free_bytes, set(building), failed_on, may_reserve, budget)
    return choice.reason if isinstance(choice, EngineWait) else choice


@pytest.mark.parametrize(("given", "expected"), CASES.values(), ids=CASES)
def test_a_job_uses_reserves_or_waits_for_a_gpu(given, expected):
    assert choose(**given) == expected
