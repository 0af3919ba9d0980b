"""Opens the source for a URI. It imports only that scheme's module, since the libraries load slowly."""

import os
import re

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext, Source
from enginefleet.source.files.saver import call_with_retries
from enginefleet.source.network.policy import check_scheme
from enginefleet.source.registry.reference import parse_reference


def canonical_uri(uri: str) -> str:
    """Rewrites the URI of a Hugging Face repository or an image as a directory, to which a file name can be added."""
    if uri.startswith("oci://"):
        return parse_reference(uri).uri
    return f"{uri}/" if re.fullmatch(r"hf://[^/]+/[^/]+?([@:]refs/pr/\d+)?", uri) else uri


def open_source(context: FetchContext) -> Source:
    scheme = context.request.uri.partition("://")[0]
    check_scheme(context.request.policy, scheme)
    match scheme:
        case "http" | "https":
            from enginefleet.source.schemes.http import HttpSource

            return HttpSource(context)
        case "hf":
            # The library reads this when it is imported. Its telemetry would call another endpoint than the source's.
            os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
            from enginefleet.source.schemes.huggingface import HuggingFaceSource

            return HuggingFaceSource(context)
        case "s3":
            from enginefleet.source.schemes.s3 import S3Source

            return call_with_retries("the credentials", lambda _: S3Source(context))
        case "gs":
            from enginefleet.source.schemes.gcs import GcsSource

            return call_with_retries("the credentials", lambda _: GcsSource(context))
        case "oci":
            from enginefleet.source.schemes.oci import OciSource

            return OciSource(context)
        case "pvc":
            from enginefleet.source.schemes.pvc import PvcSource

            return PvcSource(context)
    raise Failure(Reason.INVALID_SPEC, "the URI must start with https, http, hf, s3, gs, oci or pvc")
