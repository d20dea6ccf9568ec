"""The searches for stop strings agree with brute force, and do little work for each character."""

import random

from tritium.engine.frontend.stops import PartialStop, completes_stop


def test_the_searches_agree_with_brute_force():
    rng = random.Random(0)

    def word(most):
        return "".join(rng.choices("ab雲", k=rng.randint(1, most)))

    for _ in range(300):
        stops = tuple(word(7) for _ in range(rng.randint(1, 4)))
        partial, text = PartialStop(stops), ""
        sent = ""
        while True:
            num_searched = len(text)
            text += word(3)
            has_stop = any(stop in text for stop in stops)
            assert completes_stop(text, num_searched, stops) == has_stop
            if has_stop or len(text) > 40:
                break
            starts = [start for start in range(len(text) + 1) if any(stop.startswith(text[start:]) for stop in stops)]
            sent += partial.release(text[num_searched:])
            assert sent == text[: starts[0]]


def test_a_stream_looks_up_each_character_at_most_twice():
    partial = PartialStop([f"{'a' * 4090}{i:06}" for i in range(256)])
    lookups = []
    begins_stop = partial._begins_stop
    partial._begins_stop = lambda ending: lookups.append(None) or begins_stop(ending)
    text = "a" * 5000 + "b" * 1000
    assert "".join(map(partial.release, text)) == text
    assert len(lookups) <= 2 * len(text)
