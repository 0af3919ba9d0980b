"""The report that `validate` and `import` print for a model repository."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

_MAX_SUBJECTS = 12


@dataclass(frozen=True)
class Note:
    """A warning about a field or a file that works differently in a pod than on the user's own Triton."""

    subject: str
    why: str


@dataclass(frozen=True)
class ModelListing:
    name: str
    backend: str
    """The backend that serves the model in a pod."""
    versions: list[int]


@dataclass(frozen=True)
class RepositoryReport:
    models: list[ModelListing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def sentences(notes: Iterable[Note], prefix: str = "") -> list[str]:
    """Returns one sentence for each reason, which lists all the subjects that it applies to."""
    subjects: dict[str, dict[str, None]] = defaultdict(dict)
    for note in notes:
        subjects[note.why][note.subject] = None
    return [f"{prefix}{_listed([*names])}: {why}" for why, names in subjects.items()]


def _listed(subjects: list[str]) -> str:
    """Lists all fields, but only the first few files, since a directory may hold thousands."""
    more = len(subjects) - _MAX_SUBJECTS
    if more <= 0 or not any("/" in subject for subject in subjects):
        return ", ".join(subjects)
    return f"{', '.join(subjects[:_MAX_SUBJECTS])} and {more} more"
