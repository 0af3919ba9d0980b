"""A short question to a tenant's pod. The whole exchange is bounded, and not each read as with an HTTP client."""

import socket
import time
from ipaddress import ip_address


def get_from_pod(pod_ip: str, port: int, path: str, seconds: float, largest_bytes: int) -> bytes:
    """The body of the answer. Raises OSError or ValueError if there is no good one."""
    deadline, reply = time.monotonic() + seconds, b""
    with socket.create_connection((str(ip_address(pod_ip)), port), seconds) as pod:
        pod.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        while len(reply) < largest_bytes and (left := deadline - time.monotonic()) > 0:
            pod.settimeout(left)
            if not (received := pod.recv(largest_bytes - len(reply))):
                head, _, body = reply.partition(b"\r\n\r\n")
                if head.split()[1:2] == [b"200"]:
                    return body
                break
            reply += received
    raise ValueError(f"{pod_ip} gave no good answer to {path}")
