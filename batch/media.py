"""An image, a video or audio in a request, and the table of spans from which the device computes M-RoPE positions.

A *span* is a run of consecutive media tokens in a prompt.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tritium.kernels.step import mrope
from tritium.messaging import Local

# The most runs of media tokens in one prompt, for a model whose positions or mask depend on them.
MAX_SPANS = 1023


class Part(NamedTuple):
    """The smallest piece of a media item that an encoder can take alone: a tile, a pair of frames or an audio clip.

    An item's parts are joined along the first axis of their inputs.
    """

    inputs: dict[str, Tensor]
    cost: int  # the tokens that the encoder works on
    tokens: int  # the rows of features that it gives


@dataclass(eq=False)
class Media:
    """One input of a request that an encoder turns into features."""

    modality: str  # image, video or audio; or text, for what an encoder-decoder reads
    digest: bytes  # SHA-256 of all that its features depend on
    tokens: int  # the rows of its features
    load: Local[Callable[[], list[Part]]]  # preprocesses it. That may be slow, so it is called off the core's thread
    # The prompt's positions that hold its features, ascending. An encoder-decoder's source has none.
    places: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    # For M-RoPE: a frame's height and width in tokens, and the positions between frames. The defaults count as text.
    grid: tuple[int, int] = (1, 1)
    time_step: float = 1.0
    # The encoder's outputs [tokens, width] while the request runs, by the name of the model's input that each fills.
    features: Local[dict[str, Tensor]] = field(default_factory=dict)


def span_table(items: Sequence[Media]) -> np.ndarray:
    """Return the table [spans, SPAN_WORDS] that the op `span_positions` reads, for items in the prompt's order.

    A span is a run of consecutive places. kernels/step/mrope.py names the columns.
    """
    no_spans = np.zeros((0, mrope.SPAN_WORDS), np.int32)
    spans = np.concatenate([no_spans, *(_spans_of(item) for item in items)])
    stops = spans[:, mrope.STOP]
    lengths = stops - spans[:, mrope.START]
    heights = spans[:, mrope.HEIGHT]
    widths = spans[:, mrope.WIDTH]
    time_steps = spans[:, mrope.TIME_STEP].view(np.float32)

    # The text after a span goes on from the span's highest position on any axis.
    last_frames = ((lengths - 1) // (heights * widths)).astype(np.float32)
    time_extents = (last_frames * time_steps).astype(np.int64) + 1
    extents = np.maximum(time_extents, np.maximum(heights, widths))
    deltas = (extents - lengths).cumsum()
    spans[:, mrope.DELTA] = deltas
    spans[:, mrope.POSITION] = stops + deltas - extents
    return spans


def _spans_of(item: Media) -> np.ndarray:
    """Return an item's rows of the span table, without the columns that depend on earlier items."""
    first_indices = np.flatnonzero(np.diff(item.places, prepend=-2) > 1)
    last_indices = np.roll(first_indices, -1) - 1
    spans = np.zeros((len(first_indices), mrope.SPAN_WORDS), np.int32)
    spans[:, mrope.START] = item.places[first_indices]
    spans[:, mrope.STOP] = item.places[last_indices] + 1
    spans[:, [mrope.HEIGHT, mrope.WIDTH]] = item.grid
    spans[:, mrope.TIME_STEP] = np.float32(item.time_step).view(np.int32)
    return spans
