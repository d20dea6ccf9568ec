from contextlib import ExitStack
from functools import cache

import pytest

from support.updates import save_trained, trainer


@pytest.fixture(scope="session")
def newer(tiny, tmp_path_factory):
    return save_trained(tmp_path_factory.mktemp("newer") / "model", tiny)


@pytest.fixture(scope="module")
def trainers():
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(trainer()))


@pytest.fixture
def pusher(trainers):
    """Tests share one until it is killed."""
    yield trainers()
    if trainers().process.poll() is not None:
        trainers.cache_clear()
