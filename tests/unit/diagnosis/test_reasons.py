import pickle

import pytest

from enginefleet.diagnosis import Failure, Reason, diagnose


@pytest.mark.parametrize("reason", Reason)
def test_a_printed_failure_is_diagnosed_as_itself(reason: Reason) -> None:
    line = f"enginefleet: {Failure(reason, 'it went wrong')}"
    diagnosis = diagnose([line])
    assert diagnosis is not None
    assert (diagnosis.reason, diagnosis.evidence) == (reason, (line,))
    assert diagnosis.remedy.endswith(".")


def test_only_passing_troubles_are_transient() -> None:
    assert Reason("GPUOutOfMemory").transient
    assert not Reason("UnsupportedOperator").transient


def test_a_failure_crosses_a_process_boundary() -> None:
    failure = pickle.loads(pickle.dumps(Failure(Reason.DISK_FULL, "no room", ["df"])))
    assert (failure.reason, failure.message, failure.evidence) == (Reason.DISK_FULL, "no room", ("df",))


@pytest.mark.parametrize("reason", Reason)
def test_no_remedy_sends_the_reader_of_explain_back_to_it(reason: Reason) -> None:
    assert "enginefleet explain" not in reason.remedy
