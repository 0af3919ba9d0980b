"""Whose fault a refused checkpoint is. TensorRT-LLM takes more with each release, so we speak only for ourselves."""

from enginefleet.diagnosis import Failure, Reason


def unsupported(predicate: str) -> Failure:
    """For a checkpoint that may be sound. The text goes on from the word `enginefleet`."""
    return Failure(Reason.UNSUPPORTED_MODEL, f"enginefleet {predicate}")


def corrupt(message: str) -> Failure:
    """For files that nothing could load."""
    return Failure(Reason.CORRUPT_CHECKPOINT, message)
