"""Real models, calibrated on real inputs by `enginefleet build` in the simulated builder image."""

import pytest

from e2e.real_models.precisions import CASES, Run

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "Magika"])
def test_a_real_model_serves_in_int8_within_its_stated_limit(tmp_path, name):
    case = next(case for case in CASES if case.name == name)
    assert Run(case, tmp_path).serves("int8", case.limit)
