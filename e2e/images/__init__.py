"""The images that the scenarios run, and the tests that need an image but no cluster."""
