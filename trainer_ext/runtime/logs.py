"""The library's loggers. They sit under transformers', so `log_level` governs them."""

import logging
import sys

import transformers

logger = transformers.logging.get_logger("transformers.trainer_ext")


class _ToStdout(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        sys.stdout.write(f"{self.format(record)}\n")  # looked up each time, as notebooks and tests replace it
        sys.stdout.flush()


_reports = logger.getChild("layout")
_reports.setLevel(logging.INFO)
_reports.addHandler(_ToStdout())
_reports.propagate = False


def report(text: str) -> None:
    """An account of the layout. It goes where `Trainer` shows its losses, unless warnings are off too."""
    if logger.isEnabledFor(logging.WARNING):
        _reports.info(text)
