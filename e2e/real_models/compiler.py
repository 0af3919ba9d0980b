"""`python -m e2e.real_models.compiler DIRECTORY` compiles the graph that `prepare` wrote there, for the visible GPU."""

import sys
from pathlib import Path

from enginefleet.api.spec.build import EngineOptions
from enginefleet.engine.task import DECISIONS_FILE, MODEL_FILE, BuildDecisions
from enginefleet.engine.tensorrt.compiler import compile_plan

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    profiles = BuildDecisions.model_validate_json((directory / DECISIONS_FILE).read_bytes()).profiles
    compile_plan(directory / MODEL_FILE, profiles, EngineOptions(precision="fp16"), b"", lambda *_: None, verbose=False)
