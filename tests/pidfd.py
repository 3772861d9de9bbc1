"""Process file descriptors, through glibc.

Python omits os.pidfd_open if it was built against old kernel headers, as conda-forge's is.
"""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_pidfd(pid):
    return _check_result(_libc.pidfd_open(pid, 0))


def send_pidfd_signal(pidfd, signal_number):
    _check_result(_libc.pidfd_send_signal(pidfd, signal_number, None, 0))
