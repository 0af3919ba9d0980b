"""Interprets the AWS_* variables, in the same way for the source pod and the engine store."""

import os
from collections.abc import Mapping
from typing import Any

ADDRESSING_STYLE = "AWS_S3_ADDRESSING_STYLE"
REQUEST_PAYER = "AWS_REQUEST_PAYER"
_CHOICES = {ADDRESSING_STYLE: ("auto", "virtual", "path"), REQUEST_PAYER: ("requester",)}


def region(*variables: Mapping[str, str]) -> str | None:
    """Returns the first AWS_REGION or AWS_DEFAULT_REGION that is set. botocore reads only the second."""
    regions = (values.get(name) for values in variables for name in ("AWS_REGION", "AWS_DEFAULT_REGION"))
    return next(filter(None, regions), None)


def keep_endpoint_to_s3() -> None:
    """Limits AWS_ENDPOINT_URL to S3. botocore would also use it for STS, as AWS_ENDPOINT_URL_STS still does."""
    if endpoint := os.environ.pop("AWS_ENDPOINT_URL", None):
        os.environ.setdefault("AWS_ENDPOINT_URL_S3", endpoint)


def addressing(variables: Mapping[str, str]) -> Any:
    """Returns the addressing style, as a value for botocore's `Config(s3=...)`."""
    return {"addressing_style": style} if (style := _choice(variables, ADDRESSING_STYLE)) else {}


def payer(variables: Mapping[str, str]) -> dict[str, Any]:
    """Returns the Requester Pays argument, which every request needs."""
    return {"RequestPayer": who} if (who := _choice(variables, REQUEST_PAYER)) else {}


def _choice(variables: Mapping[str, str], name: str) -> str | None:
    if (value := variables.get(name)) and value not in _CHOICES[name]:
        raise ValueError(f"{name} must be {' or '.join(_CHOICES[name])}")
    return value
