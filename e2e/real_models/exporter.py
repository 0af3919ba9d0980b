"""`python exporter.py REPOSITORY FILE` exports a model of the Hugging Face Hub with PyTorch's default settings.

It runs in a virtual environment of its own, and imports nothing of this project.
"""

import sys

import torch
import transformers

_BATCH, _LENGTH = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
_TOKENS = torch.ones(2, 16, dtype=torch.int64)
_PICTURES = {"pixel_values": torch.zeros(2, 3, 224, 224)}

# Each model's class, example inputs, dynamic axes and output.
_MODELS = {
    "google/flan-t5-small": (
        "T5EncoderModel",
        {"input_ids": _TOKENS, "attention_mask": _TOKENS.clone()},
        {0: _BATCH, 1: _LENGTH},
        "last_hidden_state",
    ),
    "facebook/wav2vec2-base-960h": (
        "Wav2Vec2ForCTC",
        {"input_values": torch.zeros(2, 16_000)},
        {0: _BATCH, 1: _LENGTH},
        "logits",
    ),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "DistilBertForSequenceClassification",
        {"input_ids": _TOKENS, "attention_mask": _TOKENS.clone()},
        {0: _BATCH, 1: _LENGTH},
        "logits",
    ),
    "microsoft/resnet-18": ("ResNetForImageClassification", _PICTURES, {0: _BATCH}, "logits"),
    "microsoft/resnet-50": ("ResNetForImageClassification", _PICTURES, {0: _BATCH}, "logits"),
}


def export(repository: str, file: str) -> None:
    kind, inputs, axes, output = _MODELS[repository]
    # PyTorch fails to export T5's fused attention.
    options = {"attn_implementation": "eager"} if kind == "T5EncoderModel" else {}
    model = getattr(transformers, kind).from_pretrained(repository, **options).eval()
    torch.onnx.export(model, (), file, kwargs=inputs, dynamic_shapes=dict.fromkeys(inputs, axes), output_names=[output])


if __name__ == "__main__":
    export(*sys.argv[1:])
