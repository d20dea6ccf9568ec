"""Applies the option `log_level` to the `tritium` logger."""

import logging
import sys

LOG_LEVELS = "debug", "info", "warning", "error", "critical"
_FORMAT = "[%(asctime)s] %(levelname)s %(message)s"


class _StderrHandler(logging.StreamHandler):
    """Writes to whatever `sys.stderr` is at the moment, unless the program's own root handlers get the record."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            self.stream = sys.stderr
            super().emit(record)


def set_log_level(level: str | None) -> None:
    """Log messages of this level and above, on stderr if the program has set up no logging. None changes nothing."""
    if level is None:
        return
    logger = logging.getLogger("tritium")
    logger.setLevel(level.upper())
    if not logger.handlers:
        handler = _StderrHandler()
        handler.setFormatter(logging.Formatter(_FORMAT, "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
