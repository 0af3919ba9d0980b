"""The comparison step, run as a subprocess: `python -m enginefleet.engine.comparison.step`.

It compares each network of a canary with the serving revision's. Other models may hold the tenant's code, so they are
never run here, and a change to their files is reported as not compared.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from enginefleet.api.difference import Difference
from enginefleet.diagnosis import Failure
from enginefleet.engine.comparison.contents import ServedNetwork, contents_of
from enginefleet.engine.comparison.network import compare_network
from enginefleet.engine.comparison.worst import worst_of
from enginefleet.engine.step import run_task
from enginefleet.engine.task import DIFFERENCE_FILE, Task
from enginefleet.engine.triton.server import TritonError

_FILES_NAMED = 4
_METHODS = {
    (True, True): "both engines, through Triton",
    (True, False): "the canary's engine through Triton, and the serving release's graph on the CPU",
    (False, True): "the canary's graph on the CPU, and the serving release's engine through Triton",
    (False, False): "both graphs on the CPU, each in its own precision",
}


def compare(task: Task, directory: Path) -> None:
    difference = compare_revisions(task, directory)
    print(f"Difference from the serving release: {difference.summary}")
    (directory / DIFFERENCE_FILE).write_text(difference.model_dump_json(by_alias=True))


def compare_revisions(task: Task, directory: Path) -> Difference:
    """Returns how far the task's revision is from its `baseline`, in the network that differs most."""
    assert task.baseline
    new, old = contents_of(task), contents_of(task.baseline)
    found = [
        _named(name, _compare(*pair, directory)) if task.revision.members else _compare(*pair, directory)
        for name, versions in old.networks.items()
        for pair in _pairs(new.networks.get(name, {}), versions)
        if pair[0].key is None or pair[0].key != pair[1].key
    ]
    gaps = [difference.not_compared for difference in found]
    gaps += [f"the canary has no ONNX model {name!r}" for name in old.networks if name not in new.networks]
    paths = sorted(new.other_files.keys() | old.other_files.keys())
    if changed := [path for path in paths if new.other_files.get(path) != old.other_files.get(path)]:
        more = f" and {len(changed) - _FILES_NAMED} more files" * (len(changed) > _FILES_NAMED)
        gaps.append(f"{', '.join(changed[:_FILES_NAMED])}{more} changed, and agents run only the ONNX models")
    if gap := "; ".join(dict.fromkeys(filter(None, gaps))):
        return worst_of(found).beside(gap)
    return worst_of(found) if found else Difference(relative_error=0, method="nothing, since no model has changed")


def _pairs(
    new: Mapping[int, ServedNetwork], old: Mapping[int, ServedNetwork]
) -> Iterator[tuple[ServedNetwork, ServedNetwork]]:
    """Yields the versions that answer the same request: those of one number, and the highest of each."""
    numbers = {(version, version) for version in new.keys() & old.keys()} | ({(max(new), max(old))} if new else set())
    return ((new[ours], old[theirs]) for ours, theirs in sorted(numbers))


def _compare(new: ServedNetwork, old: ServedNetwork, directory: Path) -> Difference:
    with (
        TemporaryDirectory(dir=directory) as ours,
        TemporaryDirectory(dir=directory) as theirs,
        TemporaryDirectory(dir=directory) as scratch,
    ):
        try:
            canary, baseline = new.task(Path(ours)), old.task(Path(theirs))
            difference = compare_network(canary, baseline, Path(scratch))
        except Failure as failure:
            return Difference(not_compared=str(failure))
    return difference.replace(method=_METHODS[bool(canary.engine), bool(baseline.engine)])


def _named(model: str, difference: Difference) -> Difference:
    """Says which model of a repository the difference is in."""
    texts = {name: getattr(difference, name) for name in ("mismatch", "local_example", "not_compared")}
    named = {name: f"model {model!r}: {text}" for name, text in texts.items() if text}
    return difference.revised(output=difference.output and f"{model}/{difference.output}", **named)


if __name__ == "__main__":
    run_task(compare, TritonError)
