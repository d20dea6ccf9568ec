"""Turns the `ssl_` options into a TLS context, with an error that names the file at fault."""

import ssl
from pathlib import Path

from tritium.errors import InputError
from tritium.server.options import ServerOptions


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """Return the server's context, for TLS 1.2 and later, or None if it speaks plain HTTP."""
    if options.ssl_certfile is None:
        if options.ssl_keyfile is not None or options.ssl_keyfile_password is not None:
            raise InputError("ssl_keyfile and ssl_keyfile_password need ssl_certfile")
        return None

    certificate_path = _pem_file("ssl_certfile", options.ssl_certfile, "CERTIFICATE")
    if options.ssl_keyfile is None:
        key_path = _pem_file("without ssl_keyfile, ssl_certfile", options.ssl_certfile, "PRIVATE KEY")
    else:
        key_path = _pem_file("ssl_keyfile", options.ssl_keyfile, "PRIVATE KEY")
    is_encrypted = False

    def password() -> str:
        """Answer OpenSSL, which would otherwise ask on the terminal."""
        nonlocal is_encrypted
        is_encrypted = True
        if options.ssl_keyfile_password is None:
            raise InputError(f"the key in {key_path} is encrypted; give ssl_keyfile_password")
        return options.ssl_keyfile_password

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(certificate_path, key_path, password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InputError(f"the key in {key_path} is not that of the certificate in {certificate_path}") from None
        if is_encrypted:
            raise InputError(f"ssl_keyfile_password does not decrypt the key in {key_path}") from None
        raise InputError(f"cannot use the certificate in {certificate_path} and its key: {error}") from None
    return context


def _pem_file(option: str, name: str, label: str) -> Path:
    """Return the path of a file that has a PEM block whose label ends so."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"{option}={name!r} is not a file")
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise InputError(f"{option}={name!r} cannot be read: {error.strerror}") from None
    if f"{label}-----".encode() not in contents:
        raise InputError(f"{option}={name!r} has no {label.lower()} in PEM format")
    return path
