import pytest

from e2e.simulation import gpus
from e2e.simulation.dra_devices import by_device_name, dra_devices
from e2e.simulation.gpus import Fixture


def test_a_device_is_named_for_the_minor_number_that_nvml_gives(node):
    cards = (gpus.l4(), gpus.l4(), gpus.l4())
    start = node(*cards)
    assert start()("minors()") == "[1, 2, 0]"
    assert start(NVIDIA_VISIBLE_DEVICES=cards[1].uuid)("minors()") == "[2]"
    assert by_device_name(Fixture(cards, dra="memory")) == dict(zip(("gpu-1", "gpu-2", "gpu-0"), cards, strict=True))


def test_a_gpu_is_offered_through_one_mechanism():
    claimed, plain = Fixture((gpus.l4(),), dra="exclusive"), Fixture((gpus.l4(),))
    assert (len(dra_devices(claimed)), len(claimed.offered())) == (1, 0)
    assert (len(dra_devices(plain)), len(plain.offered())) == (0, 1)


def test_a_nodes_gpus_are_in_one_slice_unless_a_test_asks_for_one_each():
    cards = (gpus.l4(), gpus.l4())
    assert [*map(len, dra_devices(Fixture(cards, dra="memory")))] == [2]
    assert [*map(len, dra_devices(Fixture(cards, dra="memory", slice_per_gpu=True)))] == [1, 1]


@pytest.mark.parametrize(("mode", "default"), [("exclusive", None), ("memory", "15Gi"), ("unlimited", "0")])
def test_the_mode_says_what_a_claim_takes_if_it_names_no_memory(mode, default):
    [[device]] = dra_devices(Fixture((gpus.t4(),), dra=mode))
    assert device["capacity"]["memory"].get("requestPolicy", {}).get("default") == default
    assert ("allowMultipleAllocations" in device) == bool(default)
