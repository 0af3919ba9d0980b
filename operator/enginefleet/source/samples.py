"""Downloads `validation.samplesUri` into a directory of its own, with the credentials that it may have."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from enginefleet.api.interface import Tensor
from enginefleet.api.source.fetch import FetchedSamples
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import SAMPLES_FILE
from enginefleet.source.base import FetchContext
from enginefleet.source.credentials import kserve
from enginefleet.source.credentials.settings import HTTP_KEYS, SAMPLES_HEADERS, SAMPLES_KEYS, FetchSettings
from enginefleet.source.downloader import Downloader
from enginefleet.source.network.origins import host_of, is_same_origin, is_web_url
from enginefleet.source.schemes.dispatch import canonical_uri

_MAX_MIB = 256
_REFUSALS = (Reason.SOURCE_UNAUTHORIZED, Reason.SOURCE_NOT_FOUND)  # some servers hide what is private
_ADVICE = (
    ". The Secret's credentials for the model go to no other origin. If the samples need their own, add "
    f"SAMPLES_HTTP_BEARER_TOKEN, SAMPLES_HTTP_AUTHORIZATION or {SAMPLES_HEADERS} to the Secret"
)


@dataclass(frozen=True)
class SampleCredentials:
    """The credentials to try for the samples: `first`, and then `if_refused`."""

    first: FetchSettings
    if_refused: FetchSettings | None = None
    advice: str = ""
    """A hint for the end of a refusal's message, if a credential was withheld."""


def credentials_for_samples(settings: FetchSettings, storage_uri: str, samples_uri: str) -> SampleCredentials:
    """Chooses which of the Secret's HTTP credentials go to the samples' server.

    They name no server, so they belong to the origin of `storageUri`. The other schemes' keys name their own endpoint.
    """
    if not is_web_url(samples_uri):
        return SampleCredentials(settings)
    anonymous = settings.without(*HTTP_KEYS, kserve.HEADERS)
    if own := _own_keys(settings, samples_uri):
        return SampleCredentials(replace(anonymous, tenant={**anonymous.tenant, **own}))
    if is_same_origin(storage_uri, samples_uri):
        return SampleCredentials(settings)
    # KServe's headers name a host. They are the samples' over TLS, unless the model is on another port there.
    is_for_samples = samples_uri.startswith("https://") and host_of(storage_uri) != host_of(samples_uri)
    named = settings if is_for_samples else settings.without(kserve.HEADERS)
    first = named.without(*HTTP_KEYS)
    if not is_web_url(storage_uri) and first != named:
        # No other URL could be meant. But several models may share the Secret, so a public file gets no token.
        return SampleCredentials(first, if_refused=named)
    return SampleCredentials(first, advice=_ADVICE if first != settings else "")


def _own_keys(settings: FetchSettings, samples_uri: str) -> dict[str, str]:
    own = {key: value for name, key in SAMPLES_KEYS.items() if (value := settings.tenant.get(name))}
    if headers := settings.tenant.get(SAMPLES_HEADERS):
        kserve.parse_headers(SAMPLES_HEADERS, headers)  # so that an error names the user's key
        own |= {kserve.HOST: host_of(samples_uri) or "", kserve.HEADERS: headers}
    return own


def fetch_samples(uri: str, context: FetchContext, directory: Path, inputs: Sequence[Tensor] | None) -> FetchedSamples:
    """Downloads and checks the samples. If the graph's `inputs` are unknown, the nodes check that the samples fit."""
    from enginefleet.engine.onnx.inputs.sample_files import read_sample_file  # it loads numpy

    claim = context.request.samples_claim_directory or context.request.claim_directory
    request = context.request.replace(uri=canonical_uri(uri), version=None, claim_directory=claim)
    credentials = credentials_for_samples(context.settings, context.request.uri, uri)
    try:
        samples = _download(replace(context, request=request), credentials, directory)
    except Failure as failure:
        advice = credentials.advice if failure.reason in _REFUSALS else ""
        raise Failure(failure.reason, f"validation.samplesUri: {failure.message}{advice}") from failure
    advice = "" if (is_archive := zipfile.is_zipfile(samples)) else credentials.advice
    digest = context.saver.digests(directory)[SAMPLES_FILE]
    if request.samples_digest not in (None, digest):
        message = f"validation.samplesUri has the digest {digest}, not {request.samples_digest}{advice}"
        raise Failure(Reason.SOURCE_CHANGED, message)
    if not is_archive:
        message = f"validation.samplesUri is not an .npz file, as numpy.savez writes one{advice}"
        raise Failure(Reason.INVALID_SAMPLES, message)
    if inputs:
        read_sample_file(samples, inputs)
    return FetchedSamples(digest=digest, size_bytes=samples.stat().st_size)


def _download(context: FetchContext, credentials: SampleCredentials, directory: Path) -> Path:
    def download_with(settings: FetchSettings) -> Path:
        downloader = Downloader(replace(context, settings=settings), directory)
        return downloader.entry(SAMPLES_FILE, _MAX_MIB << 20, f"the limit of {_MAX_MIB} MiB for samples")

    if not credentials.if_refused:
        return download_with(credentials.first)
    try:
        if zipfile.is_zipfile(samples := download_with(credentials.first)):
            return samples
        samples.unlink()  # probably a sign-in page
    except Failure as failure:
        if failure.reason not in _REFUSALS:
            raise
    return download_with(credentials.if_refused)
