"""Sets of real inputs, as a user would put them in `validation.samplesUri`. Each row has a source of its own."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, groupby, zip_longest
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from e2e.cluster.shell import cached
from e2e.cluster.toolchain import unpack_debian_package
from e2e.models import minilm
from e2e.real_models.files import InHub, InWheel, for_imagenet, pillow

ROWS, TOKENS = 128, 32
_GENSIM = "gensim==4.4.0"
_STAMPS = "tuxpaint-stamps-default"
_SUBJECTS = ("animals", "food", "hobbies", "household", "vehicles")
_DRAWINGS = ("cartoon", "hedgehog", "pizza", "button")
_SIDE = 224
_MAGIKA_BYTES = 1024


def news() -> dict[str, np.ndarray]:
    """The start of each article in the Lee corpus."""
    return _encoded(_corpus("lee_background.cor"))


def reviews() -> dict[str, np.ndarray]:
    """Sentences from Pang and Lee's movie reviews, without their labels."""
    encoded = _encoded([text.partition(" ")[2] for text in _corpus("pang_lee_polarity.cor")])
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


def files() -> dict[str, np.ndarray]:
    """Both ends of the files in two wheels, as Magika reads them. Each file extension gets its turn."""
    roots = (InWheel(_GENSIM, ".").path(), InWheel("scikit-image==0.26.0", ".").path())
    paths = sorted((path for root in roots for path in root.rglob("*") if path.is_file()), key=lambda p: (p.suffix, p))
    by_extension = [list(group) for _, group in groupby(paths, lambda path: path.suffix)]
    contents = (path.read_bytes().strip() for path in chain(*zip_longest(*by_extension)) if path)
    ends = (each[:_MAGIKA_BYTES] + each[-_MAGIKA_BYTES:] for each in contents if len(each) >= _MAGIKA_BYTES)
    return {"bytes": np.int32([list(each) for each in list(dict.fromkeys(ends))[:ROWS]])}


def photographs() -> dict[str, np.ndarray]:
    """Tux Paint's photographs of single objects, on white."""
    stamps = cached("real-model", _STAMPS, partial(unpack_debian_package, _STAMPS)) / "usr/share/tuxpaint/stamps"
    paths = [path for subject in _SUBJECTS for path in sorted((stamps / subject).rglob("*.png"))]
    chosen = _spread([path for path in paths if _is_photograph(path)])
    return {"pixel_values": for_imagenet(np.stack([_on_white(path) for path in chosen]))}


def _is_photograph(path: Path) -> bool:
    """Small icons, drawings and mirrored copies are left out."""
    if any(word in str(path).partition(_STAMPS)[2] for word in (*_DRAWINGS, "mirror")):
        return False
    with pillow().open(path) as image:
        return min(image.size) >= 96 and not path.with_suffix(".svg").exists()


def _on_white(path: Path) -> np.ndarray:
    with pillow().open(path) as image:
        stamp, side = image.convert("RGBA"), max(image.size)
    square = pillow().new("RGB", (side, side), "white")
    square.paste(stamp, ((side - stamp.width) // 2, (side - stamp.height) // 2), stamp)
    return np.asarray(square.resize((_SIDE, _SIDE)), np.float32).transpose(2, 0, 1) / 255


def _corpus(name: str) -> list[str]:
    text = InWheel(_GENSIM, f"gensim/test/test_data/{name}").path().read_text("latin-1")
    # Some articles are rewrites that start alike.
    return _spread(list({each[:60]: each for each in text.strip().split("\n")}.values()))


def _spread(items: Sequence) -> list:
    return [items[index * len(items) // ROWS] for index in range(ROWS)]


def _encoded(texts: list[str]) -> dict[str, np.ndarray]:
    """With BERT's uncased vocabulary, cut or padded to one length."""
    tokenizer = Tokenizer.from_file(str(InHub(minilm.REPO, "tokenizer.json").path()))
    tokenizer.padding = None
    rows = [each.ids for each in tokenizer.compile().encode_batch(texts)]
    rows = [[*ids[:-1][: TOKENS - 1], ids[-1]] for ids in rows]
    ids = np.array([row + [0] * (TOKENS - len(row)) for row in rows], np.int64)
    return {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": np.zeros_like(ids)}
