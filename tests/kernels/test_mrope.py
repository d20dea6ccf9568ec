"""Positions from the table of spans, against transformers' own, on random layouts and through the Triton kernels."""

import random

import numpy as np
import pytest
import torch

from support.media import QWEN, network, skip_without_a_reference_for_video
from tritium.batch.limits import Limits
from tritium.batch.lowering import Lowering
from tritium.batch.media import MAX_SPANS, Media, span_table
from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.batch.tables import Shape
from tritium.kernels import catalog  # noqa: F401
from tritium.kernels.runtime.dispatch import Kernels

NEW_TOKENS = 6


def random_layout(rng, model):
    """A request, and transformers' positions for its prompt and output."""
    kinds, items, grids, seconds = [0] * rng.randrange(4), [], {1: [], 2: []}, []
    vision = model.config.vision_config
    for _ in range(rng.randrange(5)):
        kind, height, width = rng.choice([1, 2]), rng.randint(1, 4), rng.randint(1, 5)
        frames, step, start = rng.randint(1, 7) if kind == 2 else 1, 1.0, len(kinds)
        grids[kind].append([frames, 2 * height, 2 * width])
        if kind == 2 and hasattr(vision, "tokens_per_second"):
            seconds.append(rng.choice([2 / 24, 2 / 29.97, 0.1, 1 / 3, 1.0, 2.5]))
            step = float(np.float32(vision.tokens_per_second) * np.float32(seconds[-1]))
        kinds += ([kind] * height * width + [0] * hasattr(vision, "deepstack_visual_indexes")) * frames
        places = start + np.flatnonzero(kinds[start:])
        items.append(Media("video", rng.randbytes(32), len(places), list, places, (height, width), step))
        kinds += [0] * rng.randint(1, 4)
    kinds += [0] * (not kinds or rng.random() < 0.5)
    whole, timing = torch.tensor([kinds + [0] * NEW_TOKENS]), {"second_per_grid_ts": torch.tensor(seconds)}
    images, videos = (torch.tensor(each) if each else None for each in grids.values())
    expected = model.get_rope_index(whole, whole, images, videos, **timing if seconds else {})[0][:, 0]
    spans, params = span_table(items) if items else None, SamplingParams(max_new_tokens=NEW_TOKENS)
    return Request(np.array(kinds, np.int32), params, media=items, spans=spans), expected


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("family", QWEN)
def test_positions_are_those_of_transformers(tiny_family, family, backend):
    skip_without_a_reference_for_video(family)
    model, rng = network(tiny_family(family)).model, random.Random(family)
    limits = Limits(rows=3, max_len=1024, chunk_size=37, page_size=4, vocab_size=8, spans=MAX_SPANS)
    scheduler, lowering = (
        Scheduler(limits, [999]),
        Lowering(limits, Kernels(torch.device("cpu"), torch.float32, backend), []),
    )
    expected, cuts, resumed = dict(random_layout(rng, model) for _ in range(14)), 0, 0
    for request in expected:
        scheduler.add(request)
    while plan := scheduler.plan():
        lowering.pack(plan, lowering.packet.numpy())
        step = lowering.expand(Shape(limits.step_tokens, limits.rows, uniform=False))
        for row, start, count, stop in zip(plan.rows, plan.query_starts, plan.query_lens, plan.seq_lens, strict=True):
            request = scheduler.requests[row]
            assert (
                step.positions[:, start : start + count].tolist() == expected[request][:, stop - count : stop].tolist()
            )
            cuts += any(item.places[0] < stop <= item.places[-1] for item in request.media)
            resumed += bool(count > 1 and stop > request.prompt_len and request.mrope_delta)
        scheduler.settle(plan, np.zeros(len(plan.rows), np.int32))
        if scheduler.requests and rng.random() < 0.25:
            scheduler.retract()
    assert scheduler.idle and cuts > 3 and resumed
