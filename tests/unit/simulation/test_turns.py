"""What neighbours on a simulated GPU cost each other in time."""

import time
from statistics import median

from e2e.simulation import gpus

PASS = 0.05


def started(*processes):
    assert all(process("passes(1, 0)") for process in processes)
    return processes


def passes_until_all_are_done(*processes, overlap=0):
    """Each does eight, so the result is 8 if they overlap."""
    started(*processes)
    start = time.monotonic()
    for process in processes:
        process.ask(f"passes(8, {PASS}, {overlap * PASS})")
    assert all(process.answer() for process in processes)
    return (time.monotonic() - start) / PASS


def test_busy_processes_together_do_one_gpus_work(node):
    start = node(gpus.l4())
    assert 23.9 < passes_until_all_are_done(start(), start(), start()) < 30


def test_an_idle_neighbour_costs_nothing_and_a_busy_one_a_pass_of_its_own(node):
    start = node(gpus.l4())
    light, *neighbours = started(start(), start(), start(), start())

    def wait():
        """In passes of a neighbour. The first falls in with the round, and a late wake-up can spoil any other."""
        own = PASS / 2
        return (median(float(light(f"passes(1, {own})")) for _ in range(7)) - own) / PASS

    assert wait() < 0.5
    for busy, neighbour in enumerate(neighbours, 1):
        neighbour.ask(f"passes(200, {PASS})")
        time.sleep(PASS)
        assert busy - 0.5 < wait() < busy + 0.5
    for neighbour in neighbours:
        neighbour.kill()
        neighbour.wait()
    assert wait() < 0.5


def test_other_cards_and_other_mig_instances_overlap(node):
    card, other = gpus.a100_mig("1g.5gb", "1g.5gb"), gpus.l4()
    start = node(card, gpus.l4(), other)
    apart = [start(CUDA_VISIBLE_DEVICES=device.uuid) for device in card.mig_devices]
    assert passes_until_all_are_done(*apart, start(CUDA_VISIBLE_DEVICES=other.uuid)) < 14


def test_instances_of_one_triton_overlap_only_in_part(node):
    start = node(gpus.l4())
    instances = [start(NVIDIA_SIMULATION_PROCESS="triton") for _ in range(4)]
    assert 16.4 < passes_until_all_are_done(*instances, overlap=0.5) < 24
