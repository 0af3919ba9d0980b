"""Gets buildah's images to the Docker-free nodes without unpacking the same layer twice.

Images are unpacked once into a seed of containerd's state, which each new node clones with hard links.
A running node is sent only the layers that it lacks.
"""

import functools
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from e2e.cluster import image_builder, oci, toolchain
from e2e.cluster.node_root import node_root
from e2e.cluster.shell import digest, locked, run

_SEED = image_builder.STORAGE / "seed"
_SEED_IMAGES = image_builder.STORAGE / "seed.json"
_BLOBS = "io.containerd.content.v1.content/blobs/sha256"

_PAUSE = Path(__file__).with_name("pause.c")
_SEED_SCRIPT = Path(__file__).with_name("seed-images.sh")


@functools.cache
def pause_image() -> str:
    return image_builder.ensure_from(
        "pause",
        digest(_PAUSE),
        'FROM scratch\nCOPY pause /pause\nENTRYPOINT ["/pause"]\n',
        lambda context: run(toolchain.binary("gcc"), "-static", "-Os", "-o", context / "pause", _PAUSE),
    )


def seed(images: Sequence[str], *, keep_others: bool = False) -> None:
    """Make the seed hold these images."""
    pause = pause_image()
    with locked("seed"):
        held = json.loads(_SEED_IMAGES.read_text()) if _SEED_IMAGES.exists() else None
        wanted = sorted({pause, *images, *(held if held and keep_others else ())})
        if held == wanted:
            return
        if held is None:  # New, or left half-written.
            shutil.rmtree(_SEED, ignore_errors=True)
            _SEED.mkdir(parents=True)
        _SEED_IMAGES.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(dir=image_builder.STORAGE) as scratch:
            oci.write_archive(Path(scratch, "images.tar"), wanted, _SEED / _BLOBS)
            run(
                *("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"),
                *("sh", _SEED_SCRIPT, node_root(), _SEED, Path(scratch, "images.tar")),
                *(set(held or ()) - set(wanted)),
            )
        _SEED_IMAGES.write_text(json.dumps(wanted))


def clone(target: Path) -> None:
    with locked("seed"):
        run("cp", "--archive", "--link", _SEED, target)
        # Layers and blobs never change. The databases do, so each node gets its own.
        for database in target.glob("*/*.db"):
            database.unlink()
            shutil.copy(_SEED / database.relative_to(target), database)


def load(images: Sequence[str], prefix: Sequence[str], var_lib: Path) -> None:
    """Import images into the running node that the command prefix enters."""
    ctr = (*prefix, "ctr", "--namespace=k8s.io", "images")
    held = run(*ctr, "list", "--quiet").split()
    if absent := [image for image in images if image not in held]:
        with tempfile.NamedTemporaryFile(dir=var_lib, suffix=".tar") as archive:
            oci.write_archive(Path(archive.name), absent, var_lib / "containerd" / _BLOBS)
            run(*ctr, "import", f"/var/lib/{Path(archive.name).name}")
