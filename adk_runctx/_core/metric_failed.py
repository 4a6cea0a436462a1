"""The error that stops a run when one of the user's own metrics gives no score."""

import traceback

from .errors import SafeToQuoteError
from .masking import mask


class MetricFailed(SafeToQuoteError):
    """`__cause__` is what the function raised, or says what it returned."""

    @property
    def traceback(self) -> str:
        """The masked traceback of the cause, without the frames that lead to the function."""
        cause = traceback.TracebackException.from_exception(self.__cause__ or self)
        ours = [n for n, frame in enumerate(cause.stack, 1) if "own_metrics" in frame.filename]
        del cause.stack[: max(ours, default=0)]
        return mask("".join(cause.format()).rstrip())
