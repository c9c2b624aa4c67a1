"""A way to a port on this host's loopback, over TLS, for the user's commands on other login nodes."""

import asyncio
import datetime
import ipaddress
import socket
import ssl
import tempfile
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from rank_runtime.record.files import write_atomically
from rank_runtime.slurm.network import LOOPBACK


def open_relay(address: str, to_port: int, certificate_file: Path) -> int:
    """Listen on a free port of `address`, and pass each connection on, for as long as this process lives.

    Clients must trust the new certificate in `certificate_file`. Its key stays in this process.
    """
    context, listener = _context_for(address, certificate_file), socket.create_server((address, 0))

    async def serve() -> None:
        server = await asyncio.start_server(partial(_pass_on, to_port), sock=listener, ssl=context)
        await server.serve_forever()

    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    return int(listener.getsockname()[1])


def _context_for(address: str, certificate_file: Path) -> ssl.SSLContext:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Reprise's private Prefect server")])
    validity = now - datetime.timedelta(days=1), now + datetime.timedelta(days=3650)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))]), False)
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
    with suppress(OSError):
        answers, server = await asyncio.open_connection(LOOPBACK, port)
        await asyncio.gather(_copy(requests, server), _copy(answers, client))
    client.close()


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(1 << 16):
            target.write(data)
            await target.drain()
    target.close()
