"""HAProxy's configuration and scripts. Every model gets the same files, with its own variables and routes."""

from importlib.resources import files

DIRECTORY = "/etc/router"
CONFIG_FILE, ROUTES_FILE = "haproxy.cfg", "routes"

FILES = {
    path.name: path.read_text()
    for path in sorted(files(__package__).iterdir(), key=lambda path: path.name)
    if path.name.endswith((".cfg", ".lua", ".pem", ".sh"))
}
