"""Guesses what an input holds from its name.

This is the only list of such names. It imports no model library, so the operator and the CLI use it too.
"""

import re
from enum import Enum


class InputKind(Enum):
    """What an input holds.

    Each value is a pattern for the words of its name, in lower case with spaces between. The first match decides.
    """

    MASK = r"mask"
    POSITIONS = r"position"
    LENGTH = r"len(gth)?s?\b"
    TIMESTEP = r"timest|\btime steps?\b"
    INDEX = r"offset|ind(ex|ices)"
    SAMPLE_RATE = r"\b(sr|sampl(e|ing) ?rate)\b"
    SIZE = r"^(?!.*batch).*\b(sizes?|shape|height|width)\b"
    THRESHOLD = r"\bthresh(old)?\b"
    FACTOR = r"\b(scales?|factor|speed|temperature|ratio|gain|sigma)\b"
    SPECTRUM = r"\b(log)?mel|fbank|spectr|input features"
    FEATURES = r"\b(embeds|embeddings|features|feats|latents)\b"
    """Features that another network computed from an image or from audio."""
    NORMALIZED_IMAGE = r"\bpixel values\b|^(?=.*\bnormali[sz]ed\b).*\b(images?|imgs?|pixels?|rgb|bgr)\b"
    RAW_IMAGE = r"\bpixels\b|^(?=.*\braw\b).*\b(images?|imgs?|pixel|rgb|bgr|photo|picture)\b"
    IMAGE = r"\b(images?|imgs?|pixel|rgb|bgr|photo|picture)\b"
    BYTES = r"\bbytes\b"
    NORMALIZED_SOUND = r"\binput values\b"
    """Audio with a variance of 1, as wav2vec2 and its relatives take it."""
    SOUND = r"audio|wav|speech|pcm|signal|samples"
    UNKNOWN = r""


COUNTS = frozenset({InputKind.POSITIONS, InputKind.LENGTH, InputKind.TIMESTEP, InputKind.INDEX})
IMAGES = frozenset({InputKind.NORMALIZED_IMAGE, InputKind.RAW_IMAGE, InputKind.IMAGE})
SOUNDS = frozenset({InputKind.NORMALIZED_SOUND, InputKind.SOUND})
_SETTINGS = frozenset({InputKind.SAMPLE_RATE, InputKind.SIZE, InputKind.THRESHOLD, InputKind.FACTOR})


def guess_input_kind(name: str, rank: int = 0) -> InputKind:
    """Returns the first kind that the name suggests.

    An input with more than two axes is never a setting such as a scale, even if it is called `multi_scale_image`.
    """
    candidates = (kind for kind in InputKind if rank <= 2 or kind not in _SETTINGS)
    return next(kind for kind in candidates if suggests(name, kind))


def suggests(text: str, kind: InputKind) -> bool:
    """Whether the text matches this kind, even if it matches an earlier one: `audio_length` also suggests sound."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)
    return bool(re.search(kind.value, " ".join(words).lower()))
