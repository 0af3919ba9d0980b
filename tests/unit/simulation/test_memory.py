"""The stand-in driver's memory, as processes that know nothing of each other meet it."""

from e2e.simulation import gpus

CONTEXT = 518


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
