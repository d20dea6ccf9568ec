import pytest

from support.server import serving
from support.templates import save_with_template, template_source

CONTEXT = 4096


@pytest.fixture(scope="session")
def qwen_site(tmp_path_factory):
    path = save_with_template(tmp_path_factory.mktemp("qwen"), template_source("qwen3"), context=CONTEXT)
    with serving(path, served_model_name="tiny", max_running_requests=4) as site:
        yield site


@pytest.fixture
def agent_site(qwen_site):
    """A server whose model has Qwen3's published template, and an empty prefix cache."""
    assert qwen_site.ask("/flush_cache", {}) == (200, {"success": True})
    yield qwen_site
    qwen_site.assert_idle()
