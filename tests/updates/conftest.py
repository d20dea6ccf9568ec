import pytest
from support_updates import save_trained, trainer


@pytest.fixture(scope="session")
def newer(tiny, tmp_path_factory):
    return save_trained(tmp_path_factory.mktemp("newer") / "model", tiny)


@pytest.fixture(scope="module")
def pusher():
    with trainer() as own:
        yield own
