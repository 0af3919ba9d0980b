"""Read sizes from a language model's configuration, under the many names that families give them. Pure."""

from collections import ChainMap
from typing import Any

from enginefleet.engine.llm.checkpoint.files import Json

LARGEST_SIZE = 1 << 24


class LayerConfig:
    """The settings of one layer. What is absent or has another form reads as 0, since the result is an estimate."""

    def __init__(self, config: Json, layer: int = 0) -> None:
        self.layer, self.model_type = layer, str(config.get("model_type"))
        own = [_layer_overrides(config.get(name), layer) for name in ("per_layer_config", "block_configs")]
        self._settings = ChainMap(*own, config)

    def __call__(self, *names: str) -> int:
        """The first of these that is set."""
        values = (self.of_layer(name) for name in names)
        return next((value for value in values if isinstance(value, int) and 0 < value <= LARGEST_SIZE), 0)

    def get(self, name: str) -> Any:
        return self._settings.get(name)

    def of_layer(self, name: str) -> Any:
        """Many settings may be a list, with an entry for each layer."""
        value = self.get(name)
        return value[self.layer % len(value)] if isinstance(value, list) and value else value

    def lists(self, name: str, first: int = 0) -> bool | None:
        """Whether this layer's number is in the list, if there is one."""
        return self.layer + first in numbers if isinstance(numbers := self.get(name), list) else None

    def within(self, name: str) -> "Sizes":
        inner = self.get(name)
        return LayerConfig(inner if isinstance(inner, dict) else {}, self.layer)

    @property
    def width(self) -> int:
        return self("hidden_size", "n_embd", "d_model")


def _layer_overrides(by_layer: object, layer: int) -> Json:
    """From a list, or from a mapping whose keys may have leading zeros."""
    entry = None
    if isinstance(by_layer, list) and layer < len(by_layer):
        entry = by_layer[layer]
    elif isinstance(by_layer, dict):
        entry = next(filter(None, (by_layer.get(f"{layer:0{digits}}") for digits in (1, 2, 3))), None)
    return {name: value for name, value in entry.items() if value is not None} if isinstance(entry, dict) else {}
