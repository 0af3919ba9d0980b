"""Builds Authorization headers, and reads the replies of token servers."""

import base64
import json
from contextlib import suppress

from enginefleet.diagnosis import Failure, Reason


def basic_authorization(pair: bytes) -> str:
    return f"Basic {base64.b64encode(pair).decode()}"


def parse_token(content: bytes, server: str, *fields: str) -> str:
    """Returns the first of these fields that a token server's JSON reply has."""
    with suppress(ValueError, AttributeError):
        token: str = next(filter(None, map(json.loads(content).get, fields)), "")
        if token and token.isascii() and token.isprintable():
            return token
    raise Failure(Reason.SOURCE_UNAVAILABLE, f"the token server {server} answered with no token")
