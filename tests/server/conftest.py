import pytest

from support import save_tiny
from support.server import LONG, serving


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("roomy"), **LONG)


@pytest.fixture(scope="session")
def shared_site(roomy):
    with serving(roomy, enable_metrics=True, served_model_name="tiny") as site:
        yield site


@pytest.fixture
def site(shared_site):
    assert shared_site.ask("/flush_cache", {}) == (200, {"success": True})
    yield shared_site
    shared_site.assert_idle()
