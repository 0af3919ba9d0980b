"""A runtime's plugin libraries, at build and at serve time."""

import pytest

from e2e.cluster import image_builder, toolchain
from e2e.cluster.shell import digest, run
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.transfer.tree import file_digest

pytestmark = pytest.mark.long

# Like a real plugin, it acts when it is loaded.
SOURCE = '#include <stdio.h>\n__attribute__((constructor)) void announce(void) { fputs("plugin loaded\\n", stderr); }'


def test_a_plugin_loads_in_the_builder_and_in_the_stock_image(lab, reinstall, tmp_path):
    library = tmp_path / "libmine.so"
    run(toolchain.binary("gcc"), "-shared", "-fPIC", "-xc", "-", "-o", library, input=SOURCE)
    dockerfile = f"FROM {lab.images.builder}\nCOPY libmine.so /opt/plugins/\n"
    builder = image_builder.ensure_from(
        "builder-with-plugin", digest(dockerfile, library), dockerfile, lambda context: run("cp", library, context)
    )
    lab.cluster.load_images(builder)
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    lab.serve("double", tiny.times(2))
    without = lab.wait_ready("double").serving_revision

    plugin = {"path": "/opt/plugins/libmine.so", "sha256": file_digest(library)}
    reinstall({"runtimes": {"default": {"builderImage": builder, "plugins": [plugin]}}})
    revision = lab.wait("double", lambda s: s.state == "Ready" and s.serving_revision != without).serving_revision

    assert lab.engines("one", revision)[0].origin == "Compiled"
    assert lab.cli("logs", "double").count("plugin loaded") == 2  # by the compiler, and by the verifying Triton
    assert "plugin loaded" in lab.kubectl("logs", lab.pods("double")[0]["metadata"]["name"])
