"""Tells the routers whether this pod wants requests, by answering HAProxy's agent check.

A router then needs neither the operator nor DNS to learn that a pod is stopping, or that an address has passed to
another model's pod.
"""

import signal
import socket
import threading
from contextlib import suppress

AGENT_PORT = 8003
UID_VARIABLE = "ENGINEFLEET_MODEL_UID"
DRAIN_SIGNAL = signal.SIGUSR1


def serve_agent_checks(pod_ip: str, model_uid: str, draining: threading.Event) -> None:
    """Answers agent checks in the background, and starts to drain at the signal from the pod's preStop hook."""
    signal.signal(DRAIN_SIGNAL, lambda *_: draining.set())
    start_agent_check_server(pod_ip, model_uid, draining)


def start_agent_check_server(pod_ip: str, model_uid: str, draining: threading.Event) -> socket.socket:
    listener = socket.create_server((pod_ip, AGENT_PORT), family=socket.AF_INET6 if ":" in pod_ip else socket.AF_INET)
    threading.Thread(target=_answer, args=(listener, model_uid, draining), daemon=True).start()
    return listener


def _answer(listener: socket.socket, model_uid: str, draining: threading.Event) -> None:
    while listener.fileno() >= 0:
        with suppress(OSError), listener.accept()[0] as router:
            router.settimeout(0.5)
            is_ours = router.recv(64).strip() == model_uid.encode()
            router.sendall(b"ready\n" if is_ours and not draining.is_set() else b"drain\n")
