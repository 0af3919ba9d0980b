"""What `validate`, `prepare`, `compare` and `build` report."""

from dataclasses import dataclass

from enginefleet.diagnosis import Failure, Reason
from enginefleet.diagnosis.failure import FieldFailure


@dataclass(frozen=True)
class ManifestProblem:
    """One entry of `problems` in the JSON output. An empty `field` stands for the whole file."""

    reason: str
    field: str
    message: str

    def __str__(self) -> str:
        return f"{self.field or 'file'}: {self.message} ({self.reason})"


def invalid_spec(field: str, message: str) -> ManifestProblem:
    return ManifestProblem(Reason.INVALID_SPEC.value, field, message)


def problem_of(failure: Failure) -> ManifestProblem:
    """Converts a failure. One that names no field is about the model's files."""
    field = failure.field if isinstance(failure, FieldFailure) else "spec.storageUri"
    return ManifestProblem(failure.reason.value, field, failure.message)
