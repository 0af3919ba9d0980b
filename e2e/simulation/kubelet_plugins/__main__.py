"""Runs both plugins in one process, so that a test can move a node between them without waiting for a pod."""

import json
import os
import sys
import threading
from pathlib import Path

from . import device_plugin, dra_driver, resource_slices

fixture, mounts_file = map(Path, sys.argv[1:])
mounts, node = json.loads(mounts_file.read_text()), os.environ["NODE_NAME"]

# It serves even while it offers nothing: the kubelet may yet have to unprepare a claim of the last test.
dra_server = dra_driver.start(dra_driver.Driver(fixture, mounts))
threading.Thread(target=resource_slices.keep_published, args=(fixture, node), daemon=True).start()
while True:
    device_plugin.serve(device_plugin.Plugin(fixture, mounts))
