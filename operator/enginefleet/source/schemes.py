"""Picks a scheme's module, and imports no other: their libraries take long to load."""

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import Context, Source
from enginefleet.source.policy import check_scheme


def open_source(context: Context) -> Source:
    scheme = context.request.uri.partition("://")[0]
    check_scheme(context.request.policy, scheme)
    match scheme:
        case "http" | "https":
            from enginefleet.source.http import HttpSource

            return HttpSource(context)
        case "hf":
            from enginefleet.source.hub import HubSource

            return HubSource(context)
        case "s3":
            from enginefleet.source.s3 import S3Source

            return S3Source(context)
        case "gs":
            from enginefleet.source.gcs import GcsSource

            return GcsSource(context)
        case "pvc":
            from enginefleet.source.claim import ClaimSource

            return ClaimSource(context)
    raise Failure(Reason.INVALID_SPEC, "the URI must start with https, http, hf, s3, gs or pvc")
