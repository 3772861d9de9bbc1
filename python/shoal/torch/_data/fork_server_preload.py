"""Makes multiprocessing's fork server ignore the preemption signals. Only that server imports this.

It still exits when its last client does. Its children get the original handlers.
"""

import os
import signal

from shoal.torch._data.workers import PREEMPTION_SIGNALS

_previous_handlers = {
    number: signal.signal(number, signal.SIG_IGN) for number in PREEMPTION_SIGNALS
}


def _restore_signals() -> None:
    """Acts once, since a child's own children inherit this hook."""
    while _previous_handlers:
        number, handler = _previous_handlers.popitem()
        signal.signal(number, handler or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})


os.register_at_fork(after_in_child=_restore_signals)
