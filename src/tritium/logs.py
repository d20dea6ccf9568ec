"""Applies the option `log_level` to the `tritium` logger, and formats its lines."""

import logging
import re
import sys

LOG_LEVELS = "debug", "info", "warning", "error", "critical"
_FORMAT = "[%(asctime)s] %(levelname)s %(message)s"


# Control characters but the newline, and the Unicode characters that end a line or reverse the text.
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class _PlainTextFormatter(logging.Formatter):
    """Keeps a client's text, even inside a traceback, from passing for a line of its own or steering a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.replace("\n", "\n    ")


class _StderrHandler(logging.StreamHandler):
    """Writes to whatever `sys.stderr` is at the moment, unless the program's own root handlers get the record."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            self.stream = sys.stderr
            super().emit(record)


def set_log_level(level: str | None, logger_name: str = "tritium") -> None:
    """Log messages of this level and above, on stderr if the program has set up no logging. None changes nothing."""
    if level is None:
        return
    logger = logging.getLogger(logger_name)
    logger.setLevel(level.upper())
    if not logger.handlers:
        handler = _StderrHandler()
        handler.setFormatter(_PlainTextFormatter(_FORMAT, "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)


def format_bytes(num_bytes: int) -> str:
    """Return a size for a log line, in MiB or GiB."""
    if num_bytes < 1 << 30:
        return f"{num_bytes / 2**20:.1f} MiB"
    return f"{num_bytes / 2**30:.2f} GiB"
