"""Fetch `validation.samplesUri` into a directory of its own."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from enginefleet.api.interface import Tensor
from enginefleet.api.source.fetch import FetchedSamples
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import SAMPLES_FILE
from enginefleet.source.base import FetchContext
from enginefleet.source.credentials.settings import FetchSettings
from enginefleet.source.downloader import Downloader
from enginefleet.source.sample_credentials import SampleCredentials, credentials_for_samples
from enginefleet.source.schemes.dispatch import canonical_uri

_LARGEST_MIB = 256
_REFUSALS = (Reason.SOURCE_UNAUTHORIZED, Reason.SOURCE_NOT_FOUND)  # some servers hide what is private


def fetch_samples(uri: str, context: FetchContext, directory: Path, inputs: Sequence[Tensor] | None) -> FetchedSamples:
    """Where the graph's `inputs` are unknown, the nodes find out whether the samples fit them."""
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
        message = f"validation.samplesUri is no .npz file, as numpy.savez writes one{advice}"
        raise Failure(Reason.INVALID_SAMPLES, message)
    if inputs:
        read_sample_file(samples, inputs)
    return FetchedSamples(digest=digest, size_bytes=samples.stat().st_size)


def _download(context: FetchContext, credentials: SampleCredentials, directory: Path) -> Path:
    def download_with(settings: FetchSettings) -> Path:
        downloader = Downloader(replace(context, settings=settings), directory)
        return downloader.entry(SAMPLES_FILE, _LARGEST_MIB << 20, f"the limit of {_LARGEST_MIB} MiB for samples")

    if not credentials.if_refused:
        return download_with(credentials.first)
    try:
        if zipfile.is_zipfile(samples := download_with(credentials.first)):
            return samples
        samples.unlink()  # a page to sign in on
    except Failure as failure:
        if failure.reason not in _REFUSALS:
            raise
    return download_with(credentials.if_refused)
