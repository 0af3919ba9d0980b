"""`enginefleet diagnose` on a log of 200 MB, beside one of a tenth that size."""

import json
import subprocess
import tempfile
import time

import psutil

from e2e.harness.fleet import CLI

_NOISE = "[12/25/2026-10:00:00] [TRT] [V] Tactic: 0x{0:016x} of layer /encoder/layer.{0}/MatMul took 0.0213 ms\n"
_CAUSE = "[TRT] [E] Error Code 1: Cuda Runtime (an illegal memory access was encountered)\n"


def measure() -> dict[str, float]:
    (tenth, _), (seconds, peak_mb) = _diagnose(20), _diagnose(200)
    return {"diagnose_s": seconds, "diagnose_growth": seconds / tenth, "diagnose_peak_mb": peak_mb}


def _diagnose(megabytes: int) -> tuple[float, float]:
    with tempfile.NamedTemporaryFile("w") as log:
        log.writelines(map(_NOISE.format, range(megabytes * 10**6 // len(_NOISE.format(0)))))
        print(_CAUSE, file=log, flush=True)
        started = time.monotonic()
        with psutil.Popen([CLI, "diagnose", log.name, "--output=json"], stdout=subprocess.PIPE) as process:
            resident = []
            while process.poll() is None:
                time.sleep(0.02)
                resident.append(process.memory_info().rss)
            assert json.load(process.stdout)["reason"] == "IllegalMemoryAccess"
        return time.monotonic() - started, max(resident) / 1e6
