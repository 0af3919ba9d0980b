"""A timing cache, which TensorRT-RTX has no use for: it times nothing at build time."""

import json


class TimingCache:
    """Like TensorRT's, it fits only the GPU model and the TensorRT version that wrote it."""

    def __init__(self, owner: str, serialized: bytes) -> None:
        self.owner, self.entries = owner, set[str]()
        if serialized:
            try:
                self.owner, entries = json.loads(serialized)
                self.entries = set(entries)
            except (ValueError, TypeError):
                self.owner = "an unreadable header"

    def serialize(self) -> memoryview:
        return memoryview(json.dumps([self.owner, sorted(self.entries)]).encode())
