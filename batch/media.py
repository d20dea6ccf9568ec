"""A picture, a video or a sound in a request, and the table of spans from which the device computes positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tritium.kernels.step import mrope
from tritium.messaging import Local

# Runs of media tokens in one prompt, for a model whose positions or mask depend on them.
MAX_SPANS = 1023


class Part(NamedTuple):
    """What an encoder can take alone: a tile, a pair of frames, a clip. An item's parts join along their first axis."""

    inputs: dict[str, Tensor]
    cost: int  # the tokens that the encoder works on
    tokens: int  # the rows of features that it gives


@dataclass(eq=False)
class Media:
    modality: str  # image, video or audio; or text, for what an encoder-decoder reads
    digest: bytes  # SHA-256 of all that its features depend on
    tokens: int
    load: Local[Callable[[], list[Part]]]  # may be slow, so it is called off the loop
    # The prompt's positions that hold its features, ascending. An encoder-decoder's source has none.
    places: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    # The tokens of a frame, and the positions between two frames. The defaults count as text does.
    grid: tuple[int, int] = (1, 1)
    time_step: float = 1.0
    features: Local[dict[str, Tensor]] = field(default_factory=dict)  # [tokens, width] by name, while its request runs


def span_table(items: Sequence[Media]) -> np.ndarray:
    """[spans, 8] for `span_positions`: one for each run of consecutive places. The items are in the prompt's order."""
    tables = [np.zeros((0, mrope.SPAN_WORDS), np.int32)]
    for item in items:
        firsts = np.flatnonzero(np.diff(item.places, prepend=-2) > 1)
        table = np.zeros((len(firsts), mrope.SPAN_WORDS), np.int32)
        table[:, mrope.START], table[:, mrope.STOP] = item.places[firsts], item.places[np.roll(firsts, -1) - 1] + 1
        table[:, [mrope.HEIGHT, mrope.WIDTH]] = item.grid
        table[:, mrope.TIME_STEP] = np.float32(item.time_step).view(np.int32)
        tables.append(table)
    start, stop, _, height, width, time_step, *_ = (spans := np.concatenate(tables)).T
    last_frames = ((stop - start - 1) // (height * width)).astype(np.float32)
    # The text after a span goes on from its highest position on any axis.
    extent = np.maximum((last_frames * time_step.view(np.float32)).astype(np.int64) + 1, np.maximum(height, width))
    spans[:, mrope.DELTA] = delta = (extent - (stop - start)).cumsum()
    spans[:, mrope.POSITION] = stop + delta - extent
    return spans
