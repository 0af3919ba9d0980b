"""Whether a spec pins all that its author may think it does."""

from enginefleet.api.model import ModelSpec

UNPINNED_FILES = "UnpinnedFiles"


def unpinned_files(spec: ModelSpec, model_digest: str) -> str | None:
    """A lone file's digest is its SHA-256, so a digest that differs from `sha256` covers more."""
    is_fixed = spec.digest or (spec.storage_uri.startswith("oci://") and "@sha256:" in spec.storage_uri)
    if is_fixed or spec.is_llm or not spec.sha256 or spec.sha256.lower() == model_digest:
        return None
    return f"sha256 pins the ONNX file, but not the weights beside it. To pin all files, set digest: {model_digest}"
