"""What holds for every reason and its remedy."""

import pickle
import re

import pytest

from enginefleet.diagnosis import Failure, Reason, diagnose


@pytest.mark.parametrize("reason", Reason)
def test_a_printed_failure_is_diagnosed_as_itself(reason: Reason) -> None:
    line = f"enginefleet: {Failure(reason, 'it went wrong')}"
    diagnosis = diagnose([line])
    assert diagnosis is not None
    assert diagnosis.reason == reason
    assert diagnosis.evidence == (line,)
    assert diagnosis.remedy.endswith(".")


def test_a_reason_says_whether_it_is_transient() -> None:
    assert Reason("GPUOutOfMemory").transient
    assert not Reason("UnsupportedOperator").transient


def test_a_failure_crosses_a_process_boundary() -> None:
    failure = pickle.loads(pickle.dumps(Failure(Reason.DISK_FULL, "no room", ["df"])))
    assert failure.reason == Reason.DISK_FULL
    assert failure.message == "no room"
    assert failure.evidence == ("df",)


@pytest.mark.parametrize("reason", Reason)
def test_no_remedy_sends_the_reader_of_explain_back_to_it(reason: Reason) -> None:
    assert "enginefleet explain" not in reason.remedy


_CHANGES_FILES = re.compile(
    r"\bexport\b|\bsave\b|\bfix (it at|the model)|\bpush it|(use|of) a checkpoint|safetensors|config\.pbtxt"
    r"|model's directory|in the graph|EXECUTION_ENV_PATH",
    re.IGNORECASE,
)
FIXED_IN_THE_FILES = [reason for reason in Reason if _CHANGES_FILES.search(reason.remedy)]


@pytest.mark.parametrize("reason", FIXED_IN_THE_FILES)
def test_a_remedy_that_changes_the_files_says_refetch(reason: Reason) -> None:
    """`retry` builds again from the files that were pinned."""
    assert "enginefleet.dev/refetch" in reason.remedy
    assert "enginefleet.dev/retry" not in reason.remedy.partition("enginefleet.dev/refetch")[0]


def test_the_remedies_that_change_files_are_recognised() -> None:
    assert {Reason.MISSING_PYTHON_MODULE, Reason.TRITON_CONFIG_INVALID, Reason.CORRUPT_ONNX} < {*FIXED_IN_THE_FILES}


@pytest.mark.parametrize("reason", Reason)
def test_only_a_plugin_justifies_turning_the_comparison_off(reason: Reason) -> None:
    clauses = re.split(r"[.,;] ", reason.remedy)
    assert [clause for clause in clauses if "compareOutputs" in clause and "plugin" not in clause] == []
