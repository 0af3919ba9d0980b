"""A minimal HTTP GET to a tenant's pod, with one deadline for the whole exchange. HTTP clients bound only each read."""

import socket
import time
from ipaddress import ip_address


def get_from_pod(pod_ip: str, port: int, path: str, seconds: float, max_bytes: int) -> bytes:
    """Returns the body of a 200 reply. Raises OSError or ValueError for any other, or one too slow or too large."""
    deadline, reply = time.monotonic() + seconds, b""
    with socket.create_connection((str(ip_address(pod_ip)), port), seconds) as pod:
        pod.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        while len(reply) < max_bytes and (left := deadline - time.monotonic()) > 0:
            pod.settimeout(left)
            if not (received := pod.recv(max_bytes - len(reply))):
                head, _, body = reply.partition(b"\r\n\r\n")
                if head.split()[1:2] == [b"200"]:
                    return body
                break
            reply += received
    raise ValueError(f"{pod_ip} did not answer 200 within the limits for {path}")
