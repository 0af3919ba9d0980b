import pytest

from enginefleet.agent.allocation.choice import Allocations, Budget, Reserve, Use, choose_gpu
from enginefleet.agent.assigned import Wait
from tests.unit.agent.builders import order

BOTH = Allocations(serving={"a", "b"})
CASES = {
    "a free GPU is reserved first": ({}, Reserve(1)),
    "a holder landed on another class": ({"allocations": Allocations(held={"z"}, holder_pods=1)}, Reserve(2)),
    "the held GPU is used": ({"allocations": Allocations(held={"b"}, holder_pods=1)}, Use(("b",))),
    "no holder came": ({"may_reserve": False}, Use(("a",))),
    "free before serving": ({"allocations": Allocations(serving={"a"}), "may_reserve": False}, Use(("b",))),
    "sharing stays within free memory": ({"allocations": BOTH, "free": (2, 4)}, Use(("b",), 3072, True, 4 << 30)),
    "a pod keeps what it may yet need": (
        {"allocations": BOTH, "free": (9, 9), "budget": Budget({"a": 9 << 30, "b": 6 << 30})},
        Use(("b",), 2560, True, 3584 << 20),
    ),
    "what a pod has taken already counts once": (
        {"allocations": BOTH, "free": (0, 3.5), "budget": Budget({"b": 6 << 30})},
        Use(("b",), 2560, True, 3584 << 20),
    ),
    "a stranger's memory is not the pod's": (
        {"allocations": BOTH, "free": (0, 6.5), "budget": Budget({"b": 6 << 30}, unknown={"b"})},
        "WaitingForGpuMemory",
    ),
    "a known need is waited for": ({"allocations": BOTH, "budget": Budget(known_need=11 << 30)}, "WaitingForGpuMemory"),
    "an idle GPU may try whatever is known": ({"budget": Budget(known_need=11 << 30)}, Reserve(1)),
    "sharing is forbidden": ({"allocations": BOTH, "share_gpu": False}, "WaitingForGpu"),
    "too little memory": ({"free": (2, 2), "source_bytes": 1 << 30}, "GPUOutOfMemory"),
    "an idle GPU may try a model of any size": ({"source_bytes": 1 << 40}, Reserve(1)),
    "another GPU after a fault": ({"allocations": None, "failed_on": "a"}, Use(("b",))),
    "the same GPU if it is the only one": ({"allocations": None, "failed_on": "a", "building": "b"}, Use(("a",))),
    "other runtimes have both": ({"building": "ab"}, "WaitingForGpu"),
    "without a kubelet, memory tells": ({"allocations": None, "free": (5, 5), "share_gpu": False}, "WaitingForGpu"),
    "two GPUs are reserved at once": ({"gpus": 2}, Reserve(2)),
    "one of two is held": ({"gpus": 2, "allocations": Allocations(held={"b"}, holder_pods=1)}, Reserve(2)),
    "both are held": ({"gpus": 2, "allocations": Allocations(held={"a", "b"}, holder_pods=2)}, Use(("a", "b"))),
    "one of two is building": ({"gpus": 2, "building": "a"}, "WaitingForGpu"),
}


def choose(allocations=Allocations(), free=(10, 10), building="", failed_on="", may_reserve=True, **fields):  # noqa: B008
    budget = fields.pop("budget", Budget())
    free_bytes = {uuid: int(gib * 2**30) for uuid, gib in zip("ab", free, strict=True)}
    choice = choose_gpu(order(**fields), allocations, free_bytes, set(building), failed_on, may_reserve, budget)
    return choice.reason if isinstance(choice, Wait) else choice


@pytest.mark.parametrize(("given", "expected"), CASES.values(), ids=CASES)
def test_choice(given, expected):
    assert choose(**given) == expected
