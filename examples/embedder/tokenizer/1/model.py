"""BERT's uncased WordPiece, with no package beyond those of Triton's image."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

LONGEST = 256  # the model was trained on no more
WORD = re.compile(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+|\S")


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        saved = json.loads(Path(__file__).with_name("tokenizer.json").read_bytes())
        self.vocabulary: dict[str, int] = saved["model"]["vocab"]

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(triton.get_input_tensor_by_name(request, "text").as_numpy()) for request in requests]

    def answer(self, texts: np.ndarray) -> Any:
        rows = [self.encode(text.decode(errors="replace")) for text in texts.ravel()]
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        outputs = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": ids * 0}
        return triton.InferenceResponse([triton.Tensor(name, value) for name, value in outputs.items()])

    def encode(self, text: str) -> list[int]:
        plain = "".join(c for c in unicodedata.normalize("NFD", text.lower()) if unicodedata.category(c) != "Mn")
        pieces = [piece for word in WORD.findall(plain) for piece in self.split(word)]
        return [self.vocabulary[piece] for piece in ["[CLS]", *pieces[: LONGEST - 2], "[SEP]"]]

    def split(self, word: str) -> list[str]:
        """Into the longest known pieces, from the left."""
        pieces: list[str] = []
        while word:
            mark = "##" if pieces else ""
            length = next((n for n in range(len(word), 0, -1) if mark + word[:n] in self.vocabulary), 0)
            if not length or len(word) > 100:
                return ["[UNK]"]
            pieces.append(mark + word[:length])
            word = word[length:]
        return pieces
