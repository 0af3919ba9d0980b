"""Fetch `validation.samplesUri` into the model's directory."""

import zipfile
from dataclasses import replace
from pathlib import Path

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import SAMPLES_FILE
from enginefleet.source.base import Context
from enginefleet.source.download import Downloader
from enginefleet.source.schemes import canonical_uri

_LARGEST_MIB = 256


def fetch_samples(uri: str, context: Context, directory: Path) -> None:
    if (directory / SAMPLES_FILE).exists():
        message = f"the model keeps weights under the name {SAMPLES_FILE}, which validation.samplesUri needs"
        raise Failure(Reason.UNSAFE_EXTERNAL_DATA, message)
    claim = context.request.samples_claim_directory or context.request.claim_directory
    request = context.request.replace(uri=canonical_uri(uri), version=None, claim_directory=claim)
    try:
        downloader = Downloader(replace(context, request=request), directory)
        samples = downloader.entry(SAMPLES_FILE, _LARGEST_MIB << 20, f"the limit of {_LARGEST_MIB} MiB for samples")
    except Failure as failure:
        raise Failure(failure.reason, f"validation.samplesUri: {failure.message}") from failure
    if not zipfile.is_zipfile(samples):
        raise Failure(Reason.INVALID_SAMPLES, "validation.samplesUri is no .npz file, as numpy.savez writes one")
