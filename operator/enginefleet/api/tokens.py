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
    """Opens the model's files. It is stored only in GpuNodes, which tenants cannot read."""
    log: str = field(repr=False)
    """Opens its build logs. It is stored in the model's status."""
    rotation: str
    """What they were made for: see `wanted_rotation`."""

    @classmethod
    def generate(cls, model: Metadata) -> Self:
        return cls(secrets.token_hex(16), secrets.token_hex(16), wanted_rotation(model))


def wanted_rotation(model: Metadata) -> str:
    """It covers the UID, so that a model that is restored or copied with its status gets tokens of its own."""
    return fingerprint([model.uid, model.annotations.get(ROTATE_ANNOTATION, "")])


def token_hash(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def matches(token: str, expected_hash: str) -> bool:
    return hmac.compare_digest(token_hash(token).encode(), expected_hash.encode(errors="replace"))


def legacy_token(model: Metadata) -> str:
    """What agents before 0.3.0 take for the transfer token. It is no secret, and opens nothing on later agents."""
    return fingerprint(["transfer", model.uid], 32)


def owner_of(token: str) -> str:
    """The name under which a model's files lie in the agents' caches, from its legacy token."""
    return fingerprint(["owner", token], 32)
