"""Leaves out the files that tools add to a repository, since they differ between otherwise equal copies."""

_IGNORED = {".git", ".DS_Store", "__MACOSX", "__pycache__", ".ipynb_checkpoints", "Thumbs.db", ".cache"}


def is_repository_file(path: str) -> bool:
    return not any(part in _IGNORED or part.startswith("._") for part in path.split("/"))
