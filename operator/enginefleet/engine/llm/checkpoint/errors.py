"""The two errors that refuse a checkpoint: it is unsupported, or it is corrupt.

TensorRT-LLM supports more models with each release, so a refusal names enginefleet's limit and not TensorRT-LLM's.
"""

from enginefleet.diagnosis import Failure, Reason


def unsupported(predicate: str) -> Failure:
    """Returns the error for a checkpoint that may be valid. `predicate` completes the sentence "enginefleet ..."."""
    return Failure(Reason.UNSUPPORTED_MODEL, f"enginefleet {predicate}")


def corrupt(message: str) -> Failure:
    """Returns the error for files that no program could load."""
    return Failure(Reason.CORRUPT_CHECKPOINT, message)
