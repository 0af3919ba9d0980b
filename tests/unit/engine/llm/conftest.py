"""Imports the source pod's fixtures, which also isolate tests from this machine's network and credentials."""

from tests.unit.source.conftest import _isolated, dns, pauses, pod, site, web

__all__ = ["_isolated", "dns", "pauses", "pod", "site", "web"]
