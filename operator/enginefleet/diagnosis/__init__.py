"""Finds the root cause of a failure in TensorRT, Triton, CUDA and Kubernetes logs."""

from enginefleet.diagnosis.failure import Diagnosis, Failure, FieldFailure
from enginefleet.diagnosis.logs import diagnose, diagnose_stream, diagnose_text
from enginefleet.diagnosis.reasons import Reason

__all__ = ["Diagnosis", "Failure", "FieldFailure", "Reason", "diagnose", "diagnose_stream", "diagnose_text"]
