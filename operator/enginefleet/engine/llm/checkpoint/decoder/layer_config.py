"""Reads one layer's settings from a model's configuration, under the many names that families give them."""

from collections import ChainMap
from typing import Any

from enginefleet.engine.llm.checkpoint.files import Json

MAX_SIZE = 1 << 24


class LayerConfig:
    """Gives the settings of one layer, with any per-layer overrides applied.

    A size that is missing or malformed reads as 0, because the totals are only estimates.
    """

    def __init__(self, config: Json, layer: int = 0) -> None:
        self.layer, self.model_type = layer, str(config.get("model_type"))
        own = [_layer_overrides(config.get(name), layer) for name in ("per_layer_config", "block_configs")]
        self._settings = ChainMap(*own, config)

    def __call__(self, *names: str) -> int:
        """Returns the first of the named sizes that is set, or 0."""
        values = (self.of_layer(name) for name in names)
        return next((value for value in values if isinstance(value, int) and 0 < value <= MAX_SIZE), 0)

    def get(self, name: str) -> Any:
        return self._settings.get(name)

    def of_layer(self, name: str) -> Any:
        """Returns a setting, or this layer's entry if the setting is a list."""
        value = self.get(name)
        return value[self.layer % len(value)] if isinstance(value, list) and value else value

    def is_listed_in(self, name: str, first: int = 0) -> bool | None:
        """Whether the named list contains this layer's number, counting from `first`. It is None without a list."""
        return self.layer + first in numbers if isinstance(numbers := self.get(name), list) else None

    def nested(self, name: str) -> "LayerConfig":
        """Returns the settings in a nested object, which are empty if there is none."""
        inner = self.get(name)
        return LayerConfig(inner if isinstance(inner, dict) else {}, self.layer)

    @property
    def width(self) -> int:
        return self("hidden_size", "n_embd", "d_model")


def _layer_overrides(by_layer: object, layer: int) -> Json:
    """Returns a layer's entry in a list, or in a mapping whose keys may have leading zeros."""
    entry = None
    if isinstance(by_layer, list) and layer < len(by_layer):
        entry = by_layer[layer]
    elif isinstance(by_layer, dict):
        entry = next(filter(None, (by_layer.get(f"{layer:0{digits}}") for digits in (1, 2, 3))), None)
    return {name: value for name, value in entry.items() if value is not None} if isinstance(entry, dict) else {}
