"""The rules that map log lines to reasons, with root causes ranked above their symptoms.

The first rule that holds wins, unless `consequences.py` lists it as a symptom of one that matched an earlier line.

`phrases.py` describes the pattern language. The phrases come from the programs' own sources. To add a message, put the
part that does not depend on the model, the machine or the version into the rule of its kind.
"""

from enginefleet.diagnosis.rules import (
    builder,
    checkpoint,
    cluster,
    driver,
    engine,
    files,
    graph,
    repository,
    resources,
    serving,
    software,
)

RULES = (
    # Broken hardware explains anything else.
    *driver.FAULTS,
    # Something was refused for a stated reason.
    *engine.REFUSED,
    *files.UNREADABLE,
    *repository.REFUSED,
    *checkpoint.REFUSED,
    *graph.UNSUPPORTED,
    *graph.SHAPES,
    *serving.REFUSED,
    # A machine that cannot do the work.
    *driver.UNFIT,
    *resources.EXHAUSTED,
    *engine.DAMAGED,
    *software.BROKEN,
    # The messages that all of the above also lead to.
    *builder.SHORTAGES,
    *builder.WRONG_ANSWERS,
    *graph.INVALID,
    *builder.INTERNAL,
    *software.SUSPECTED,
    *files.UNREACHABLE,
    *checkpoint.SUSPECTED,
    *repository.SUSPECTED,
    *serving.SUSPECTED,
    *cluster.EVENTS,
    # Guesses from where an error arose, or from how a process ended.
    *driver.GUESSES,
    *graph.GUESSES,
    *files.GUESSES,
    *repository.GUESSES,
    *serving.GUESSES,
    *engine.GUESSES,
    *resources.GUESSES,
    *builder.GUESSES,
    *cluster.GUESSES,
    *driver.WITHOUT_GPU,
)
