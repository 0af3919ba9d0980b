"""What `validate` and `import` say of a repository's model. Pure."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

_MOST_SUBJECTS = 12


@dataclass(frozen=True)
class Note:
    """A field or a file that does not work in the pod as it did on the team's own Triton."""

    subject: str
    why: str


@dataclass(frozen=True)
class ModelReport:
    name: str
    backend: str
    """In the pod."""
    versions: list[int]


@dataclass(frozen=True)
class RepositoryReport:
    models: list[ModelReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def sentences(notes: Iterable[Note], prefix: str = "") -> list[str]:
    """One for each reason, with all that it holds for."""
    subjects: dict[str, dict[str, None]] = defaultdict(dict)
    for note in notes:
        subjects[note.why][note.subject] = None
    return [f"{prefix}{_listed([*names])}: {why}" for why, names in subjects.items()]


def _listed(subjects: list[str]) -> str:
    """A configuration's fields are all named, but a directory may hold thousands of files."""
    more = len(subjects) - _MOST_SUBJECTS
    if more <= 0 or not any("/" in subject for subject in subjects):
        return ", ".join(subjects)
    return f"{', '.join(subjects[:_MOST_SUBJECTS])} and {more} more"
