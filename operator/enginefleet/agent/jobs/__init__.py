"""Runs the jobs that fetch, compile, verify, publish and benchmark an engine, and tracks their failures."""
