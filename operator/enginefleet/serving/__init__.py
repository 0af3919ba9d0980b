"""The code that runs inside a Triton pod.

It uses only the standard library, since the pod runs NVIDIA's stock image. The folder stays flat, since the agent packs
its files into launcher.pyz. Every pod's start waits for its imports, so it avoids slow ones, such as `dataclasses`.
"""
