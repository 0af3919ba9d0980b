"""Maps HTTP statuses and exceptions to failure reasons."""

import errno
import ssl
from collections.abc import Iterator
from http.client import responses

from enginefleet.diagnosis import Failure, Reason

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class RetryableFailure(Failure):
    """A transient failure that is worth retrying at once."""


def status_failure(status: int, what: str, detail: str = "") -> Failure:
    message = f"{what} answered {status} {detail or responses.get(status, '')}"
    if status in (404, 410):
        return Failure(Reason.SOURCE_NOT_FOUND, message)
    if status in (401, 403, 407):
        return Failure(Reason.SOURCE_UNAUTHORIZED, message)
    return (RetryableFailure if status in _TRANSIENT_STATUSES else Failure)(Reason.SOURCE_UNAVAILABLE, message)


def network_failure(error: BaseException, what: str) -> Failure:
    """Returns the failure for an exception from an HTTP library."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, Failure):  # a library has wrapped the network guard's refusal
            return cause
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Failure(
                Reason.SOURCE_UNAVAILABLE,
                f"the certificate of {what} is not trusted ({cause.verify_message}); "
                "a private CA goes in the Secret's ca.crt or the chart value source.caBundle",
            )
    # The outer exceptions only repeat the innermost, with the URL.
    root = causes[-1]
    if "Tunnel connection failed: 407" in str(root):
        return status_failure(407, f"the proxy for {what}")
    through = " through the proxy" if any("Proxy" in type(cause).__name__ for cause in causes) else ""
    return RetryableFailure(
        Reason.SOURCE_UNAVAILABLE, f"cannot download {what}{through}: {type(root).__name__}: {root}"
    )


def as_failure(error: Exception) -> Failure:
    """Returns the failure for any exception that ended a fetch."""
    for cause in _causes(error):
        if isinstance(cause, Failure):
            return cause
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return Failure(Reason.DISK_FULL, f"cannot store the model: {cause.strerror}")
        if isinstance(cause, OSError) and cause.errno in (errno.EROFS, errno.EIO):
            return Failure(Reason.VOLUME_MOUNT_FAILED, f"a volume of the source pod failed: {cause}")
    return Failure(Reason.UNKNOWN, f"{type(error).__name__}: {error}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
