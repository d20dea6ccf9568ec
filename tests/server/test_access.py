"""Web pages and a proxy's clients reach a loopback server too, and must not pass for local programs."""

import re
import socket
from dataclasses import replace

import pytest

from tritium.engine.kv_transfer.link import Exchange

ASK = "/generate", {"text": "a", "sampling_params": {"max_new_tokens": 1}}
ADMIN_REQUESTS = {
    "/flush_cache": {},
    "/abort_request": {"rid": "absent"},
    "/load_lora_adapter": {"lora_name": "a", "lora_path": "absent"},
    "/unload_lora_adapter": {"lora_name": "a"},
    "/resume_memory_occupation": {},
}
CLIENT_ROUTES = (
    r"/v[12]/.*|/(generate|encode|classify|rerank|tokenize|detokenize|health|health_generate|metrics)"
    r"|/(get_)?(model_info|server_info|weight_version|load)"
)


@pytest.fixture
def configure(site, monkeypatch):
    """Return a function that changes the shared server's options for one test."""

    def change(**options):
        monkeypatch.setattr(site.service, "options", replace(site.service.options, **options))

    return change


def admin_statuses(site, **headers):
    return {site.ask(path, body, **headers)[0] for path, body in ADMIN_REQUESTS.items()}


def raw_status(port, request):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(request.encode())
        return int(connection.makefile("rb").readline().split()[1])


@pytest.mark.parametrize("host", ["page.example:30000", "localhost.page.example", "127.0.0.1.page.example", "[", ""])
def test_a_foreign_host_is_refused(site, host):
    status, body = site.ask(*ASK, Host=host)
    assert status == 403
    assert "--allowed-hosts" in body["error"]["message"]
    assert site.ask("/server_info", Host=host)[0] == 403


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:8000", "127.0.0.1:1", "[::1]:30000", "0.0.0.0:30000"])
def test_names_of_this_machine_are_served(site, host):
    assert site.ask(*ASK, Host=host, Origin=f"http://{host}")[0] == 200


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("origin", ["https://page.example", "null", "http://localhost.page.example"])
def test_a_foreign_origin_is_refused_on_any_address(site, monkeypatch, origin, is_local):
    monkeypatch.setattr(site.service, "is_local", is_local)
    assert site.ask(*ASK, Origin=origin)[0] == 403


def test_a_public_address_or_a_key_answers_to_any_name(site, configure, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(site.service, "is_local", False)
        assert site.ask(*ASK, Host="llm.example")[0] == 200
    configure(api_key="key")
    assert site.ask(*ASK, Host="llm.example")[0] == 401
    assert site.ask(*ASK, Host="llm.example", x_api_key="key")[0] == 200


def test_a_proxys_name_is_served_but_unlocks_no_admin_route(site, configure):
    configure(allowed_hosts=("other.example, LLM.example",), enable_weight_updates=True)
    assert site.ask(*ASK, Host="llm.example:443", Origin="https://llm.example")[0] == 200
    assert site.ask(*ASK, Host="page.example")[0] == 403
    assert admin_statuses(site, Host="llm.example") == {403}
    assert admin_statuses(site, Host="localhost") == {403}


@pytest.mark.parametrize("header", ["X-Forwarded-For", "X-Forwarded-Proto", "Forwarded", "X-Real-IP", "Via"])
def test_a_forwarded_request_unlocks_no_admin_route(site, configure, header):
    configure(enable_weight_updates=True)
    assert site.ask(*ASK, **{header: "127.0.0.1"})[0] == 200
    assert admin_statuses(site, **{header: "127.0.0.1"}) == {403}


def test_a_proxy_that_adds_no_header_is_known_by_its_protocol(site):
    request = "GET /flush_cache HTTP/{}\r\nHost: 127.0.0.1\r\n\r\n"
    assert raw_status(site.port, request.format("1.1")) == 200
    assert raw_status(site.port, request.format("1.0")) == 403


@pytest.mark.parametrize("api_key", [None, "key"])
def test_only_the_admin_key_opens_the_admin_routes_and_it_is_never_shown(site, configure, api_key):
    configure(api_key=api_key, admin_api_key="secret", enable_weight_updates=True)
    assert admin_statuses(site) == {401}
    assert admin_statuses(site, x_api_key="key") == {401}
    assert site.ask("/flush_cache", Authorization="Bearer secret", X_Forwarded_For="192.0.2.1")[0] == 200
    status, info = site.ask("/server_info", x_api_key="key")
    assert status == 200
    assert "secret" not in str(info)


def test_every_route_is_an_admin_route_unless_it_is_known_to_serve_only_its_caller(site, configure):
    configure(api_key="key", admin_api_key="secret", enable_weight_updates=True)
    paths = site.ask("/openapi.json", x_api_key="key")[1]["paths"]
    admin_paths = [path for path in paths if not re.fullmatch(CLIENT_ROUTES, path)]
    assert ADMIN_REQUESTS.keys() < set(admin_paths)
    for path in admin_paths:
        for method in paths[path]:
            body = None if method == "get" else ADMIN_REQUESTS.get(path, {})
            assert site.ask(path, body, x_api_key="key")[0] == 401, path


def test_a_web_page_cannot_open_the_bootstrap_port():
    handshake = (
        "GET /handover HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    )
    exchange = Exchange(("127.0.0.1", 0), timeout=5)
    try:
        assert raw_status(exchange.port, handshake + "\r\n") == 101
        assert raw_status(exchange.port, handshake + "Origin: https://page.example\r\n\r\n") == 403
    finally:
        exchange.close()
