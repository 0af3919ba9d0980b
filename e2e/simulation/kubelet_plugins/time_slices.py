"""Which time slices a container gets, under the default policy of NVIDIA's device plugin, `distributed`."""

import random
from collections import Counter
from collections.abc import Collection


def gpu_of(identity: str) -> str:
    return identity.partition("::")[0]


def distribute(offered: Collection[str], available: Collection[str], required: Collection[str], size: int) -> list[str]:
    """Each comes from the GPU with the fewest taken, whatever its memory holds. Ties fall at random."""
    free = [identity for identity in available if identity in offered and identity not in required]
    random.shuffle(free)
    taken = Counter(map(gpu_of, offered)) - Counter(map(gpu_of, free))
    picked: Counter[str] = Counter()
    chosen = list(required)
    while free and len(chosen) < size:
        best = min(free, key=lambda identity: (taken[gpu_of(identity)], picked[gpu_of(identity)]))
        free.remove(best)
        chosen.append(best)
        taken[gpu_of(best)] += 1
        picked[gpu_of(best)] += 1
    return chosen
