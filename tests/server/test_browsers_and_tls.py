"""What a browser needs in order to call the server from a page, and HTTPS."""

import http.client
import json
import shutil
import ssl
import subprocess

import pytest

from support.server import HELLO, serving
from tritium.cli.main import run
from tritium.server.service import Service

ORIGIN = "https://chat.example"
CHAT = "/v1/chat/completions"
REQUEST = {"model": "any", "messages": HELLO, "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def open_to_pages(tiny):
    origins = (f"{ORIGIN}:443/",)
    with serving(
        tiny, allowed_origins=origins, api_key="key", admin_api_key="admin", enable_cache_report=False
    ) as site:
        yield site


def exchange(site, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", site.port, timeout=60)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json", **headers})
    response = connection.getresponse()
    response.read()
    connection.close()
    return response


def test_a_preflight_passes_without_a_key_but_only_for_an_allowed_origin(open_to_pages):
    asked = {
        "Access_Control_Request_Method": "POST",
        "Access_Control_Request_Headers": "authorization,content-type,x-stainless-os",
        "Access_Control_Request_Private_Network": "true",
    }
    response = exchange(open_to_pages, "OPTIONS", CHAT, Origin=ORIGIN, **asked)
    assert response.status == 200
    assert response.getheader("access-control-allow-origin") == ORIGIN
    assert "POST" in response.getheader("access-control-allow-methods")
    assert "authorization" in response.getheader("access-control-allow-headers")  # a * would not cover it

    response = exchange(open_to_pages, "OPTIONS", CHAT, Origin="https://page.example", **asked)
    assert response.getheader("access-control-allow-origin") is None
    assert open_to_pages.ask(CHAT, REQUEST, Origin="https://page.example", x_api_key="key")[0] == 403


@pytest.mark.parametrize(
    ("path", "body", "key", "status"),
    [
        (CHAT, REQUEST, "key", 200),
        (CHAT, REQUEST | {"stream": True}, "key", 200),
        (CHAT, REQUEST | {"temperature": -1}, "key", 400),
        (CHAT, REQUEST, "wrong", 401),
        ("/flush_cache", {"a": 1}, "key", 401),
        ("/absent", REQUEST, "key", 404),
    ],
)
def test_a_page_may_read_answers_streams_and_errors(open_to_pages, path, body, key, status):
    response = exchange(open_to_pages, "POST", path, body, Origin=ORIGIN, Authorization=f"Bearer {key}")
    assert (response.status, response.getheader("access-control-allow-origin")) == (status, ORIGIN)
    assert response.getheader("access-control-expose-headers") == "*"


@pytest.mark.in_process
def test_a_page_may_read_the_error_of_a_fault_in_the_server(open_to_pages, monkeypatch):
    monkeypatch.setattr(Service, "reserve", lambda *_: 1 / 0)
    response = exchange(open_to_pages, "POST", CHAT, REQUEST, Origin=ORIGIN, x_api_key="key")
    assert (response.status, response.getheader("access-control-allow-origin")) == (500, ORIGIN)


def test_cached_tokens_are_reported_unless_that_is_switched_off(site, open_to_pages):
    def cached_tokens(server):
        server.ask(CHAT, REQUEST, x_api_key="key")
        return server.ask(CHAT, REQUEST, x_api_key="key")[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens(site) > 0
    assert cached_tokens(open_to_pages) == 0


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with two certificates for loopback, their keys, and the first key again, encrypted."""
    if not shutil.which("openssl"):
        pytest.skip("it needs the openssl command")
    folder = tmp_path_factory.mktemp("keys")
    commands = [
        f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout {name}.key -out {name}.pem "
        "-days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        for name in ("own", "other")
    ]
    for command in [*commands, "pkey -in own.key -aes128 -passout pass:sesame -out locked.key"]:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_a_client_that_verifies_the_certificate_gets_a_stream_over_tls(tiny, keys):
    files = {"ssl_certfile": str(keys / "own.pem"), "ssl_keyfile": str(keys / "locked.key")}
    with serving(tiny, ssl_keyfile_password="sesame", **files) as site:

        def ask(trusted, method, path, body=None):
            context = ssl.create_default_context(cafile=keys / trusted)
            connection = http.client.HTTPSConnection("127.0.0.1", site.port, context=context, timeout=60)
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            text = connection.getresponse().read().decode()
            connection.close()
            return text

        with pytest.raises(ssl.SSLCertVerificationError):
            ask("other.pem", "GET", "/health")
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            site.ask("/health")
        events = ask("own.pem", "POST", CHAT, REQUEST | {"stream": True})
        assert '"length"' in events
        assert events.endswith("data: [DONE]\n\n")
        info = ask("own.pem", "GET", "/server_info")
        assert "locked.key" in info
        assert "sesame" not in info


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile own.key", "need ssl_certfile"),
        ("--ssl-certfile absent.pem --ssl-keyfile own.key", "ssl_certfile='absent.pem' is not a file"),
        ("--ssl-certfile own.key --ssl-keyfile own.pem", "ssl_certfile='own.key' has no certificate"),
        ("--ssl-certfile own.pem", "without ssl_keyfile, ssl_certfile='own.pem' has no private key"),
        ("--ssl-certfile own.pem --ssl-keyfile other.key", "is not that of the certificate"),
        ("--ssl-certfile own.pem --ssl-keyfile locked.key", "is encrypted; give ssl_keyfile_password"),
        ("--ssl-certfile own.pem --ssl-keyfile locked.key --ssl-keyfile-password x", "does not decrypt"),
        ("--allowed-origins https://chat.example/app", "has no path"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_looked_for(keys, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(keys)
    assert run(["serve", "--model", ".", "--port", "0", *flags.split()]) == 2
    assert message in capsys.readouterr().err
