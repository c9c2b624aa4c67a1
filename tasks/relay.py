"""A way to a port on this host's loopback, over TLS, for the user's processes on other hosts."""

import asyncio
import datetime
import ipaddress
import socket
import ssl
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from rank_runtime.record.files import write_atomically
from rank_runtime.slurm.cluster import LOOPBACK


@contextmanager
def open_relay(address: str, to_port: int, certificate_file: Path) -> Iterator[int]:
    """Listen on a free port of `address` during the block, and pass each connection on. Yields the port.

    Clients must trust the new certificate in `certificate_file`. Its key stays in this process.
    """
    context, listener = _context_for(address, certificate_file), socket.create_server((address, 0))
    is_over = Future[None]()

    async def serve() -> None:
        server = await asyncio.start_server(partial(_pass_on, to_port), sock=listener, ssl=context)
        await asyncio.wrap_future(is_over)
        server.close()

    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    try:
        yield listener.getsockname()[1]
    finally:
        is_over.set_result(None)


def _as_subject(address: str) -> x509.GeneralName:
    with suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(address))
    return x509.DNSName(address)


def _context_for(address: str, certificate_file: Path) -> ssl.SSLContext:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Reprise's private Prefect server")])
    validity = now - datetime.timedelta(days=1), now + datetime.timedelta(days=3650)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
        .add_extension(x509.SubjectAlternativeName([_as_subject(address)]), False)
        .sign(key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )
    write_atomically(certificate_file, certificate, mode=0o644)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate)
        context.load_cert_chain(file.name)
    return context


async def _pass_on(port: int, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
    with suppress(OSError, asyncio.CancelledError):
        answers, server = await asyncio.open_connection(LOOPBACK, port)
        await asyncio.gather(_copy(requests, server), _copy(answers, client))
    client.close()


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(1 << 16):
            target.write(data)
            await target.drain()
    target.close()
