"""What router pods find in the Secrets that they mount, as a test dictates."""

from enginefleet.api.names import fingerprint
from enginefleet.controller.manifests.common import SECRETS_LABEL
from enginefleet.controller.views.router import SecretState

_MISSING = SecretState(problem="missing", detail="the Secret has no key", usable=False)
_NAMES = (None, "tokens", "other", "certificate")


class Secrets:
    def __init__(self):
        self.states = {}

    def of(self, router):
        label = router["metadata"]["labels"].get(SECRETS_LABEL)
        names = next(([a, b] for a in _NAMES for b in _NAMES if fingerprint([a, b]) == label), [None, None])
        return {
            kind: self.states.get(name, _MISSING) for kind, name in zip(("tokens", "tls"), names, strict=True) if name
        }
