"""Compares a pin with what a spec asks for."""

from enginefleet.api.model import InferenceModel, ModelSpec
from enginefleet.api.names import ROLLBACK_DIGEST_ANNOTATION, fingerprint
from enginefleet.api.source.fetch import PinnedSource, PinOrigin


def model_origin(model: InferenceModel) -> PinOrigin:
    spec = model.spec
    checksums = [(checksum or "").lower() for checksum in (spec.sha256, spec.digest)]
    return PinOrigin(
        uri=fingerprint([spec.model_format.name, spec.storage_uri]),
        refetch=model.refetch_token,
        checksums=fingerprint(checksums) if any(checksums) else "",
    )


def samples_origin(model: InferenceModel, uri: str) -> PinOrigin:
    return PinOrigin(uri=fingerprint(uri), refetch=model.refetch_token)


def rollback_digest_mark(model: InferenceModel) -> str:
    """Returns the annotation's value for a `digest` that a rollback sets: its start, and a hash of its origin."""
    return f"{(model.spec.digest or '')[:12]}-for-{fingerprint([model.spec.storage_uri, model.refetch_token], 8)}"


def has_rollback_digest(model: InferenceModel) -> bool:
    mark = model.metadata.annotations.get(ROLLBACK_DIGEST_ANNOTATION, "")
    return bool(model.spec.digest) and mark.partition("-")[0] == rollback_digest_mark(model).partition("-")[0]


def has_stale_digest(model: InferenceModel) -> bool:
    """Whether a rollback's `digest` has outlasted its URI. Most tools leave a field alone that they did not write."""
    mark = model.metadata.annotations.get(ROLLBACK_DIGEST_ANNOTATION)
    return has_rollback_digest(model) and mark != rollback_digest_mark(model)


def checksums_match(spec: ModelSpec, pinned: PinnedSource) -> bool:
    """Whether the pinned files are known to have the checksums that the spec gives, if it gives any."""
    sha256s = (pinned.sha256,) if pinned.sha256 else (pinned.digest, pinned.model_digest)
    return (
        pinned.format == spec.model_format.name
        and (not spec.sha256 or spec.sha256.lower() in sha256s)
        and (not spec.digest or spec.digest.lower() in (pinned.digest, pinned.own_digest))
    )


def checksums_identify(spec: ModelSpec, pinned: PinnedSource) -> bool:
    """Whether the spec's checksums match these files and no others, so that a download could bring nothing new."""
    return checksums_match(spec, pinned) and bool(spec.digest or (spec.sha256 or "").lower() == pinned.own_digest)
