"""Stands in for the image's `preprocessing` model."""

from typing import Any

import numpy as np

from . import models
from .engines import LlmError
from .tokenizer import AutoTokenizer

# The real model looks up the types of these when it loads, used or not.
_DECLARED = {
    *("EMBEDDING_BIAS_WORDS", "EMBEDDING_BIAS_WEIGHTS", "INPUT_ID", "DECODER_INPUT_ID", "REQUEST_INPUT_LEN"),
    *("REQUEST_DECODER_INPUT_LEN", "BAD_WORDS_IDS", "STOP_WORDS_IDS", "OUT_END_ID", "OUT_PAD_ID"),
    *("OUT_PROMPT_TABLE_EXTRA_IDS", "PIXEL_VALUES", "IMAGE_SIZES"),
}


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config, parameters = models.configuration(
            arguments,
            inputs=("QUERY", "REQUEST_OUTPUT_LEN", "EMBEDDING_BIAS_WORDS", "EMBEDDING_BIAS_WEIGHTS"),
            required=("tokenizer_dir", "multimodal_model_path"),
            optional=("add_special_tokens", "gpt_model_path", "max_num_images"),
        )
        if missing := _DECLARED - {tensor["name"] for tensor in config["input"] + config["output"]}:
            raise LlmError(f"the configuration does not declare {sorted(missing)}")
        self.tokenizer = AutoTokenizer.from_pretrained(parameters["tokenizer_dir"])
        self.images = 0
        if parameters["multimodal_model_path"]:
            models.read_config(parameters["multimodal_model_path"])
            engine = models.read_config(parameters["gpt_model_path"])
            built, self.images = engine["build_config"], int(parameters.get("max_num_images", 1))
            # As in the real model, a table of the wrong size gives each image the wrong number of tokens.
            self.visual_tokens = built["max_prompt_embedding_table_size"] // built["max_batch_size"] // self.images
            self.first_visual_token = engine["pretrained_config"]["vocab_size"]

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(models.tensors(request)) for request in requests]

    def _answer(self, inputs: dict[str, np.ndarray]) -> Any:
        text = inputs["QUERY"].item().decode()
        # As in the real model, an error here fails every request of the batch.
        tokens = self._with_images(text) if self.images else self.tokenizer.encode(text)
        end = np.array([[self.tokenizer.eos_token_id]], np.int32)
        return models.response(
            INPUT_ID=np.array([tokens], np.int32),
            REQUEST_INPUT_LEN=np.array([[len(tokens)]], np.int32),
            REQUEST_OUTPUT_LEN=inputs["REQUEST_OUTPUT_LEN"],
            OUT_END_ID=end,
            OUT_PAD_ID=end,
            DECODER_INPUT_ID=end,
        )

    def _with_images(self, text: str) -> list[int]:
        first, *rest = text.split("<image>") if self.images > 1 else ("", text)
        if len(rest) > self.images:
            raise LlmError(f"the prompt places {len(rest)} images, and a request may have {self.images}")
        rest = [part for part in rest[:-1] if part] + rest[-1:]  # the real one takes adjacent images for one
        tokens = self.tokenizer.encode(f"USER: {first}")
        for index, part in enumerate(rest):
            start = self.first_visual_token + index * self.visual_tokens
            tokens += [*range(start, start + self.visual_tokens), *self.tokenizer.encode(part, False)]
        return tokens + self.tokenizer.encode(" ASSISTANT:", False)
