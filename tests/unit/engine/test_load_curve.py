"""The curves of a repository's engines combine into one."""

from enginefleet.engine.load_curve import chained, curve_point


def test_a_request_waits_for_each_model_and_queues_at_one_that_cannot_batch():
    widest = [curve_point(1, 0.011, 0.01), curve_point(2, 0.013, 0.012), curve_point(8, 0.021, 0.02)]
    coarse = [curve_point(1, 0.02, 0.02), curve_point(5, 0.04, 0.04)]
    single = [curve_point(1, 0.006, 0.005)]
    assert chained([single, widest, coarse]) == [
        curve_point(1, 0.011 + 0.02 + 0.006, 0.01 + 0.02 + 0.005),
        curve_point(2, 0.013 + 0.025 + 0.011, 0.012 + 0.025 + 0.01),
        curve_point(8, 0.021 + 0.064 + 0.041, 0.02 + 0.064 + 0.04),
    ]
