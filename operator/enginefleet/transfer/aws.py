"""What the source pod and the engine store both make of AWS_* variables."""

import os
from collections.abc import Mapping
from typing import Any

ADDRESSING_STYLE = "AWS_S3_ADDRESSING_STYLE"
REQUEST_PAYER = "AWS_REQUEST_PAYER"
_CHOICES = {ADDRESSING_STYLE: ("auto", "virtual", "path"), REQUEST_PAYER: ("requester",)}


def region(*variables: Mapping[str, str]) -> str | None:
    """botocore reads only the second of these."""
    regions = (values.get(name) for values in variables for name in ("AWS_REGION", "AWS_DEFAULT_REGION"))
    return next(filter(None, regions), None)


def keep_endpoint_to_s3() -> None:
    """botocore would ask AWS_ENDPOINT_URL for the pod's role too. AWS_ENDPOINT_URL_STS still does that."""
    if endpoint := os.environ.pop("AWS_ENDPOINT_URL", None):
        os.environ.setdefault("AWS_ENDPOINT_URL_S3", endpoint)


def addressing(variables: Mapping[str, str]) -> Any:
    """For `Config(s3=...)`."""
    return {"addressing_style": style} if (style := _choice(variables, ADDRESSING_STYLE)) else {}


def payer(variables: Mapping[str, str]) -> dict[str, Any]:
    """An argument for every request."""
    return {"RequestPayer": who} if (who := _choice(variables, REQUEST_PAYER)) else {}


def _choice(variables: Mapping[str, str], name: str) -> str | None:
    if (value := variables.get(name)) and value not in _CHOICES[name]:
        raise ValueError(f"{name} must be {' or '.join(_CHOICES[name])}")
    return value
