"""Download a directory from the server that an offer names, and from no impostor."""

from pathlib import Path
from typing import IO, cast

import urllib3

from enginefleet.api.gpunode import Offer
from enginefleet.diagnosis import Failure, Reason
from enginefleet.transfer.server import TOKEN_HEADER
from enginefleet.transfer.tree import DamagedTreeError, unpack

# A source pod is offered the moment it runs, a little before it listens.
_RETRIES = urllib3.Retry(connect=6, read=0, other=0, redirect=False, backoff_factor=0.1, backoff_max=1)


def download(offer: Offer, directory: Path, limit_bytes: int) -> None:
    if not offer.certificate:  # urllib3 would take that to mean any certificate
        raise Failure(Reason.SOURCE_UNAVAILABLE, f"the offer of {offer.url} names no certificate")
    pool = urllib3.PoolManager(
        cert_reqs="CERT_NONE",
        assert_fingerprint=offer.certificate,
        retries=_RETRIES,
        timeout=urllib3.Timeout(connect=3, read=30),
    )
    try:
        with (
            pool,
            pool.request("GET", offer.url, headers={TOKEN_HEADER: offer.token}, preload_content=False) as response,
        ):
            if response.status != 200:
                raise Failure(Reason.SOURCE_UNAVAILABLE, f"{offer.url} answered {response.status}")
            unpack(cast(IO[bytes], response), directory, offer.digest, limit_bytes)
    except (urllib3.exceptions.HTTPError, DamagedTreeError) as error:
        raise Failure(Reason.SOURCE_UNAVAILABLE, f"copying from {offer.url} failed: {error}") from error
