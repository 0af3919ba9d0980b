"""What runs inside a Triton pod. Standard library only, since the pod runs NVIDIA's stock image."""
