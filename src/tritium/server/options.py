"""The server's own options, defined as the engine's are."""

from dataclasses import dataclass

from tritium.engine.config.option_fields import option
from tritium.server.chat.formats.known import CALL_FORMATS, REASONING_FORMATS

TOOL_PARSERS = ("auto", *sorted(CALL_FORMATS))
REASONING_PARSERS = ("auto", *sorted(REASONING_FORMATS))
SECRET_OPTIONS = ("api_key", "admin_api_key", "ssl_keyfile_password")  # no answer or log may show these


@dataclass(frozen=True)
class ServerOptions:
    """The options that `tritium serve` takes besides the engine's. docs/server.md lists them."""

    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(30000, "0 takes a free one.", low=0, high=65535)
    api_key: str | None = option(None, "Every route but health and metrics then asks for it.")
    admin_api_key: str | None = option(None, "The admin routes then ask for it, and not for api_key.")
    allowed_hosts: tuple[str, ...] = option((), "Host names to answer to besides loopback's, such as a proxy's.")
    allowed_origins: tuple[str, ...] = option((), "Origins of web pages that may call the server. * is any.")
    ssl_certfile: str | None = option(
        None, "A PEM file with the certificate and its chain. The server then speaks HTTPS."
    )
    ssl_keyfile: str | None = option(None, "A PEM file with the private key; by default ssl_certfile.")
    ssl_keyfile_password: str | None = option(None, "The password of that key, if it is encrypted.")
    served_model_name: str | None = option(None, "The model's name in answers; by default model_path.")
    max_queued_requests: int = option(4096, "Requests that may wait, besides those that run.", low=0, high=2**20)
    tokenizer_worker_num: int = option(1, "Processes that handle HTTP, tokenize and detokenize.", low=1, high=256)
    tool_call_parser: str = option("auto", "How tool calls are written. auto reads the template.", choices=TOOL_PARSERS)
    reasoning_parser: str = option(
        "auto", "How reasoning is written. auto reads the template.", choices=REASONING_PARSERS
    )
    response_store_mb: int = option(256, "MiB for stored responses. 0 stores none.", low=0, high=2**20)
    response_store_ttl: int = option(3600, "Seconds for which a response stays stored.", low=1, high=2**31)
    enable_cache_report: bool | None = option(
        None, "Count cached tokens in usage, as by default. With `--no-enable-cache-report` clients are told 0."
    )
    enable_metrics: bool = option(False, "Serve /metrics.")
    enable_weight_updates: bool = option(False, "Serve the routes that replace weights and release memory.")
    log_requests: bool = option(False, "Log a line for each request, without its text.")
    profile_dir: str | None = option(
        None, "The folder that profiles must go into; by default ~/.cache/tritium/profiles."
    )
    allowed_media_domains: tuple[str, ...] = option((), "Fetch media from these hosts only, private ones too.")
    allowed_local_media_path: str | None = option(None, "A folder whose files requests may name.")


def split_commas(entries: tuple[str, ...]) -> list[str]:
    """Return the lower-case items of an option whose entries may each list several, divided by commas."""
    return [item.strip().lower() for entry in entries for item in entry.split(",")]
