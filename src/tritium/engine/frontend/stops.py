"""Searches a growing text for stop strings, at a cost for each character that stays small for many long ones."""

from bisect import bisect_left
from collections.abc import Sequence


def completes_stop(text: str, num_searched: int, stops: tuple[str, ...]) -> bool:
    """Return whether a stop string ends after the first `num_searched` characters."""
    return any(text.endswith(stops, 0, end) for end in range(num_searched + 1, len(text) + 1))


class PartialStop:
    """Holds back the end of a stream's text for as long as it may grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = sorted(stops)
        self.longest = max(map(len, stops), default=0)
        self.held = ""

    def release(self, new_text: str) -> str:
        """Take more text, and return what may be sent now."""
        text = self.held + new_text
        num_safe = max(len(text) - self.longest + 1, 0)
        while num_safe < len(text) and not self._begins_stop(text[num_safe:]):
            num_safe += 1
        self.held = text[num_safe:]
        return text[:num_safe]

    def _begins_stop(self, ending: str) -> bool:
        index = bisect_left(self.stops, ending)  # the strings that begin with it sort right after it
        return index < len(self.stops) and self.stops[index].startswith(ending)
