"""Stands in for `transformers` 4.57: its AutoTokenizer, over the real `tokenizers` library."""

import json
from collections.abc import Iterable
from pathlib import Path

import tokenizers


class AutoTokenizer:
    def __init__(self, directory: Path) -> None:
        tokenizers.set_max_threads(1)
        self._real = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json")).compile()
        self.vocab_size = self._real.get_vocab_size()
        # Like transformers, this cannot read past a byte-order mark.
        settings = json.loads((directory / "tokenizer_config.json").read_text())
        if isinstance(settings.get("extra_special_tokens"), list):
            raise AttributeError("'list' object has no attribute 'keys'")
        if (kind := settings.get("tokenizer_class")) == "TokenizersBackend":
            raise ValueError(f"Tokenizer class {kind} does not exist or is not currently imported.")
        own_file = directory / "chat_template.jinja"
        self.chat_template = own_file.read_text() if own_file.exists() else settings.get("chat_template")
        self.eos_token_id = self._real.token_to_id(settings.get("eos_token", "<|endoftext|>"))

    @classmethod
    def from_pretrained(cls, directory: str, trust_remote_code: bool = False) -> "AutoTokenizer":
        return cls(Path(directory))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [int(token) for token in self._real.encode(text, add_special_tokens=add_special_tokens).ids]

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = True) -> str:
        known = [int(token) for token in tokens if token < self.vocab_size]
        return self._real.decode(known, skip_special_tokens=skip_special_tokens)
