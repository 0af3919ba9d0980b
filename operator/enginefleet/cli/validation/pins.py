"""Checks a spec's `sha256` and `digest` against a local copy of the model."""

from pathlib import Path

from enginefleet.api.model import ModelSpec
from enginefleet.diagnosis import Failure, FieldFailure, Reason
from enginefleet.formats import FORMATS


def model_digest(spec: ModelSpec, path: Path) -> str | None:
    """Returns the digest of a copy that has passed its checks, or None if the copy lacks its weights."""
    from enginefleet.source.local import local_digest

    try:
        return local_digest(FORMATS[spec.model_format.name], path)
    except Failure:  # the copy has passed its checks, so it is a configuration without its weights
        return None


def check_pins(spec: ModelSpec, path: Path) -> None:
    if (spec.sha256 or spec.digest) and (digest := model_digest(spec, path)):
        check_digest(spec, digest)


def check_digest(spec: ModelSpec, digest: str) -> None:
    if message := FORMATS[spec.model_format.name].unpinned_files(spec, digest):
        raise FieldFailure(Reason.UNPINNED_FILES, "spec.sha256", message)
    # With samples, `digest` may be that of the model and the samples together, which only the cluster has.
    if spec.digest and spec.digest.lower() != digest and not spec.validation.samples_uri:
        raise FieldFailure(Reason.CHECKSUM_MISMATCH, "spec.digest", f"the files have the digest {digest}")
