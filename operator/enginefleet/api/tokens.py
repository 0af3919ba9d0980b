"""A model's two random tokens, and the hashes that stand for them."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from typing import Self

from enginefleet.api.names import ROTATE_ANNOTATION, fingerprint
from enginefleet.api.schema import Metadata


@dataclass(frozen=True, slots=True)
class Tokens:
    transfer: str = field(repr=False)
    """The token for the model's files. It is stored only in GpuNodes, which tenants cannot read."""
    log: str = field(repr=False)
    """The token for the model's build logs. It is stored in the model's status."""
    rotation: str
    """The `wanted_rotation` for which the tokens were generated."""

    @classmethod
    def generate(cls, model: Metadata) -> Self:
        return cls(secrets.token_hex(16), secrets.token_hex(16), wanted_rotation(model))


def wanted_rotation(model: Metadata) -> str:
    """Returns a hash that changes when the tokens must. It covers the UID, so a restored or copied model gets its
    own."""
    return fingerprint([model.uid, model.annotations.get(ROTATE_ANNOTATION, "")])


def token_hash(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def matches(token: str, expected_hash: str) -> bool:
    return hmac.compare_digest(token_hash(token).encode(), expected_hash.encode(errors="replace"))


def legacy_token(model: Metadata) -> str:
    """Returns what agents before 0.3.0 use as the transfer token. It is no secret, and later agents refuse it."""
    return fingerprint(["transfer", model.uid], 32)


def owner_of(token: str) -> str:
    """Returns the ID that marks a model's files in the agents' caches, given its legacy token."""
    return fingerprint(["owner", token], 32)
