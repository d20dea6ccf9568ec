"""The search for stop strings, which is the only place where the core's thread handles text.

The search runs there so that a request ends in the step that completes its stop string.
"""

from typing import Any, NamedTuple

import numpy as np

from tritium.batch.params import SamplingParams
from tritium.engine.frontend.detokenizer import Detokenizer, find_stop
from tritium.engine.frontend.stops import completes_stop


class StopMatch(NamedTuple):
    """A stop string that has been found in a request's output."""

    string: str
    text: str  # the output up to the stop string, or with `no_stop_trim` up to its end
    num_extra_tokens: int  # that came after the token which completed it


class StopSearch:
    """Detokenizes one job's output as it grows, and looks for its stop strings."""

    def __init__(self, tokenizer: Any, prompt: np.ndarray, params: SamplingParams) -> None:
        self.detokenizer = Detokenizer(
            tokenizer, prompt, params.skip_special_tokens, params.spaces_between_special_tokens
        )
        self.keeps_stop_string = params.no_stop_trim
        self.stop_strings = params.stop
        self.min_new_tokens = params.min_new_tokens
        self.num_tokens = 0  # output tokens that have been searched
        self.num_chars = 0  # and the length of their text

    def extend(self, new_tokens: list[int], ends_with_stop_token: bool) -> StopMatch | None:
        """Add tokens one by one, and return the first stop string that they complete.

        The text of a stop token is not searched.
        """
        searched_tokens = new_tokens[:-1] if ends_with_stop_token else new_tokens
        for count, token in enumerate(searched_tokens, 1):
            text = self.detokenizer.extend([token])
            num_old_chars = self.num_chars
            self.num_chars = len(text)
            self.num_tokens += 1
            if self.num_tokens < self.min_new_tokens or not completes_stop(text, num_old_chars, self.stop_strings):
                continue
            match = find_stop(text, num_old_chars, self.stop_strings)
            if match:
                start, string = match
                end = start + len(string) if self.keeps_stop_string else start
                return StopMatch(string, text[:end], len(new_tokens) - count)
        return None
