"""Reports an uncaught removal from the job in one line, without a traceback.

A task that the job no longer needs, such as a replacement that is still waiting when the work ends,
gets an Error with the code CANCELLED. That is no failure, and the job ignores its exit status.
"""

import sys
from types import TracebackType

# The end of each status with which the driver removes a task.
_REMOVAL_SUFFIX = "this task is no longer needed"

# The status of a spare that is still waiting when the job ends. It exits silently.
_UNUSED_SPARE_MESSAGE = f"this spare was not used, and {_REMOVAL_SUFFIX}"


def shorten_report_if_removal(error: Exception) -> None:
    """If `error` is a removal, wraps sys.excepthook to handle it and any error raised from it."""
    message = str(error)
    if not message.endswith(_REMOVAL_SUFFIX):
        return
    previous_hook = sys.excepthook

    def report_exception(
        kind: type[BaseException], exception: BaseException, traceback: TracebackType | None
    ) -> None:
        if error not in (exception, exception.__cause__):
            previous_hook(kind, exception, traceback)
        elif message.endswith(_UNUSED_SPARE_MESSAGE):
            sys.exit(0)
        else:
            print(f"shoal: {message}", file=sys.stderr)

    sys.excepthook = report_exception
