"""The real all-MiniLM-L6-v2: downloaded outside the cluster, which has no route out, and served inside it."""

import sys
import threading
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

from e2e.cluster.base import Cluster
from e2e.cluster.process import Daemon
from e2e.cluster.shell import REPOSITORY, cached
from tests.servers.hub import HubServer

REPO = "Xenova/all-MiniLM-L6-v2"
MANIFEST = REPOSITORY / "examples/minilm-tuned.yaml"
SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again."]
_PORT = 8090
HUB_VARIABLE = {"name": "HF_ENDPOINT", "value": f"http://hub.test:{_PORT}"}


@cache
def files() -> Path:
    def download(directory: Path) -> None:
        for name in ("onnx/model.onnx", "tokenizer.json"):
            hf_hub_download(REPO, name, local_dir=directory)

    return cached("minilm", "1", download)


def start_hub(cluster: Cluster) -> None:
    """It stops with the cluster."""
    command = ("env", f"--chdir={REPOSITORY}", sys.executable, "-m", __name__, cluster.host_address)
    Daemon(cluster.directory, "hub").start(*cluster.prefix, *command)


def encode(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(str(files() / "tokenizer.json"))
    tokenizer.padding = Padding()  # to the longest sentence
    encoded = tokenizer.compile().encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in encoded], np.int64) for name, field in fields.items()}


def embed(hidden_state: np.ndarray, attention_mask: np.ndarray) -> np.ndarray:
    """The mean over real tokens, at unit length, as the model's card prescribes."""
    summed = (hidden_state * attention_mask[..., np.newaxis]).sum(axis=1)
    return summed / np.linalg.norm(summed, axis=1, keepdims=True)


if __name__ == "__main__":
    with HubServer(sys.argv[1], port=_PORT) as hub:
        hub.publish(REPO, files())
        threading.Event().wait()
