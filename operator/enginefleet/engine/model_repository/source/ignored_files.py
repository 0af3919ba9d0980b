"""Which files of a repository are part of it. Tools leave the others, and no two copies have the same."""

_LITTER = {".git", ".DS_Store", "__MACOSX", "__pycache__", ".ipynb_checkpoints", "Thumbs.db", ".cache"}


def is_repository_file(path: str) -> bool:
    return not any(part in _LITTER or part.startswith("._") for part in path.split("/"))
