from e2e.simulation.kubelet_plugins.time_slices import distribute, gpu_of

OFFERED = [f"{gpu}::{replica}" for gpu in "ab" for replica in range(4)]


def outcomes(taken, size=1, required=()):
    available = [identity for identity in OFFERED if identity not in taken]
    return {"".join(sorted(map(gpu_of, distribute(OFFERED, available, required, size)))) for _ in range(60)}


def test_a_slice_comes_from_the_gpu_with_the_fewest_taken():
    assert outcomes({"a::0"}) == {"b"}
    assert outcomes({"a::0", "b::1", "b::3"}) == {"a"}


def test_nothing_may_rely_on_how_a_tie_falls():
    assert outcomes({"a::0", "b::0"}) == {"a", "b"}


def test_several_slices_are_spread_as_far_as_the_counts_allow():
    assert outcomes({"a::0"}, size=2) == {"ab"}
    assert outcomes({"a::0", "a::1"}, size=2) == {"bb"}
    assert outcomes(set(), size=2, required=["a::2"]) == {"ab"}
