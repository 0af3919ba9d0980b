"""Starts a process that has no network but its own loopback, and can gain no privileges."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from enginefleet.diagnosis import Failure, Reason

_Result = TypeVar("_Result")

_CLONE_NEWNET, _CLONE_NEWUTS, _CLONE_NEWIPC = 0x40000000, 0x04000000, 0x08000000
_PR_SET_NO_NEW_PRIVS = 38
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolated(start: Callable[[], _Result]) -> _Result:
    """Calls `start` in new network, UTS and IPC namespaces.

    Namespaces belong to a thread, and a process inherits those of the thread that starts it. So `start` runs in a
    short-lived thread, and the agent's other threads keep their network.
    """

    def confine_and_start() -> _Result:
        _confine()
        return start()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(confine_and_start).result()


def why_not_isolated() -> Failure | None:
    """Returns the failure that `isolated` would raise here, or None if it works."""
    try:
        return isolated(lambda: None)
    except Failure as failure:
        return failure


def _confine() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    try:
        if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.unshare(_CLONE_NEWNET | _CLONE_NEWUTS | _CLONE_NEWIPC):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # MPI and PyTorch listen on the address of the host's name, and the pod's own does not exist in here.
        socket.sethostname("localhost")
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        message = f"a build cannot be given a network namespace of its own: {error.strerror}"
        raise Failure(Reason.BUILD_NOT_ISOLATED, message) from error
