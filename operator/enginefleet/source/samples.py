"""Fetch `validation.samplesUri` into a directory of its own."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from enginefleet.api.fetch import FetchedSamples
from enginefleet.api.network import Tensor
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import SAMPLES_FILE
from enginefleet.source.base import Context
from enginefleet.source.download import Downloader
from enginefleet.source.schemes import canonical_uri

_LARGEST_MIB = 256


def fetch_samples(uri: str, context: Context, directory: Path, inputs: Sequence[Tensor] | None) -> FetchedSamples:
    """Where the graph's `inputs` are unknown, the nodes find out whether the samples fit them."""
    from enginefleet.engine.sample_files import read_sample_file  # it loads numpy

    claim = context.request.samples_claim_directory or context.request.claim_directory
    request = context.request.replace(uri=canonical_uri(uri), version=None, claim_directory=claim)
    try:
        downloader = Downloader(replace(context, request=request), directory)
        samples = downloader.entry(SAMPLES_FILE, _LARGEST_MIB << 20, f"the limit of {_LARGEST_MIB} MiB for samples")
    except Failure as failure:
        raise Failure(failure.reason, f"validation.samplesUri: {failure.message}") from failure
    digest = context.saver.digests(directory)[SAMPLES_FILE]
    if request.samples_digest not in (None, digest):
        message = f"validation.samplesUri has the digest {digest}, not {request.samples_digest}"
        raise Failure(Reason.SOURCE_CHANGED, message)
    if not zipfile.is_zipfile(samples):
        raise Failure(Reason.INVALID_SAMPLES, "validation.samplesUri is no .npz file, as numpy.savez writes one")
    if inputs:
        read_sample_file(samples, inputs)
    return FetchedSamples(digest=digest, size_bytes=samples.stat().st_size)
