"""Generates speech and images that have the structure of real ones.

White noise has the same energy at every frequency, and no quiet or flat parts. A network's filters are trained on real
signals, where they cancel or add up far more than on noise. So noise would hide FP16 overflows.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Signal = NDArray[np.float32]

SAMPLE_RATE = 16_000
_SYLLABLE = SAMPLE_RATE // 5
_FORMANTS = ((300, 800), (900, 2200), (2400, 3200))  # the ranges of a vowel's resonances, in Hz
_ROOM_NOISE, _BEYOND_THE_BAND = 5e-4, 0.02
_SHAPES = 12


def speech(shape: Sequence[int], random: np.random.Generator) -> Signal:
    """Returns audio from -1 to 1, along the longest axis after the batch's.

    Each row has a different voice, and every second row is limited to the telephone band.
    """
    time = max(range(len(shape)), key=lambda axis: (axis > 0, shape[axis], axis))
    others = [size for axis, size in enumerate(shape) if axis != time]
    rows = np.empty((math.prod(others), shape[time]), np.float32)
    for index, row in enumerate(rows if rows.size else ()):
        row[:] = _utterance(shape[time], random, on_the_telephone=bool(index % 2))
    return np.ascontiguousarray(np.moveaxis(rows.reshape(*others, shape[time]), -1, time))


def _utterance(length: int, random: np.random.Generator, *, on_the_telephone: bool) -> Signal:
    """Returns vowels, hisses and pauses over room noise. It starts in a vowel, so that a short one is not silent."""
    pitch, count = random.uniform(90, 240), length // _SYLLABLE + 2
    kinds = ["vowel", *random.choice(["vowel", "hiss", "pause"], count - 1, p=[0.6, 0.15, 0.25])]
    sound = np.concatenate([_syllable(kind, pitch, random) for kind in kinds])[_SYLLABLE // 3 :][:length]
    sound += _ROOM_NOISE * np.abs(sound).max() * random.standard_normal(length)
    if on_the_telephone:
        gains = np.interp(np.fft.rfftfreq(length, 1 / SAMPLE_RATE), (3400, 4000), (1, _BEYOND_THE_BAND))
        sound = np.fft.irfft(np.fft.rfft(sound) * gains, length)
    return np.asarray(sound / np.abs(sound).max(), np.float32)


def _syllable(kind: str, pitch: float, random: np.random.Generator) -> NDArray[np.float64]:
    if kind == "pause":
        return np.zeros(_SYLLABLE)
    hertz = np.fft.rfftfreq(_SYLLABLE, 1 / SAMPLE_RATE)
    if kind == "hiss":
        source, tract, level = random.standard_normal(_SYLLABLE), np.minimum(hertz / 4000, 1) ** 2, 0.05
    else:  # the pulses of the vocal folds, at a gliding pitch, have every harmonic
        first, last = pitch * random.uniform(0.85, 1.15, 2)
        cycles = np.cumsum(np.linspace(first, last, _SYLLABLE)) / SAMPLE_RATE
        source, tract, level = np.diff(np.floor(cycles), prepend=0), hertz / (1 + (hertz / 120) ** 2), 1
        for low, high in _FORMANTS:
            formant = random.uniform(low, high)
            tract = tract / (1 - (hertz / formant) ** 2 + 1j * hertz * 100 / formant**2)
    wave = np.fft.irfft(np.fft.rfft(source) * tract, _SYLLABLE) * np.hanning(_SYLLABLE)
    return np.asarray(wave / np.abs(wave).max() * level * random.uniform(0.2, 1))


def pictures(shape: Sequence[int], random: np.random.Generator) -> Signal:
    """Returns images from 0 to 1. Height and width are the last two axes, or the two before a last axis of colours."""
    colours_last = len(shape) > 2 and shape[-1] <= 4 < shape[-3 if len(shape) > 3 else -2]
    planar = [*shape[:-3], shape[-1], *shape[-3:-1]] if colours_last else list(shape)
    colours = planar[-3] if len(planar) > 3 or colours_last else 1
    drawn = np.empty((math.prod(planar[:-2]) // max(colours, 1), colours, *planar[-2:]), np.float32)
    for picture in drawn if drawn.size else ():
        picture[:] = _picture(colours, planar[-2], planar[-1], random)
    return np.ascontiguousarray(np.moveaxis(drawn.reshape(planar), -3, -1) if colours_last else drawn.reshape(planar))


def _picture(colours: int, height: int, width: int, random: np.random.Generator) -> Signal:
    """Returns a texture under flat and textured shapes with sharp edges, and rows of strokes like printed text."""
    texture = _texture(height, width, random)
    tint = _texture(height, width, random) * random.standard_normal((colours, 1, 1), np.float32)
    picture = 0.45 + 0.2 * texture + 0.06 * tint
    y, x = np.ogrid[:height, :width]
    for index in range(_SHAPES):
        (top, left), (tall, wide) = random.uniform(0, 1, 2), random.uniform(0.04, 0.3, 2)
        down, across = np.abs(y / height - top) / tall, np.abs(x / width - left) / wide
        inside = down**2 + across**2 < 1 if index % 2 else (down < 1) & (across < 1)
        colour = random.uniform(0, 1) + 0.15 * random.standard_normal((colours, 1))
        if index < _SHAPES - 2:
            picture[:, inside] = colour + (0.1 * texture[inside] if index % 3 else 0)
        else:  # black on white, and white on black, which saturate
            strokes = (random.random((height // 3 + 1, width // 2 + 1)) < 0.4)[y // 3, x // 2] & (y % 20 < 12)
            picture[:, inside] = strokes[inside] ^ bool(index % 2)
    return np.asarray(np.clip(picture, 0, 1), np.float32)


def _texture(height: int, width: int, random: np.random.Generator) -> Signal:
    """Returns noise with a variance of 1 whose amplitude falls as 1/f, as a photograph's does."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, np.newaxis], np.fft.rfftfreq(width)).astype(np.float32)
    frequency[0, 0] = np.inf
    noise = random.standard_normal((height, width), np.float32)
    texture = np.fft.irfft2(np.fft.rfft2(noise) / frequency, (height, width))
    return np.asarray(texture / (texture.std() or 1), np.float32)
