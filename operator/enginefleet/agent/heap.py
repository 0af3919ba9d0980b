"""Keep the memory that a job has freed from staying with the agent, on every GPU node, for good."""

import ctypes

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Before any thread starts. glibc would give each its own, up to eight a core, and each keeps its last blocks."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)
