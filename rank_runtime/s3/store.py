"""The S3 client, and `ctx.store` on top of it. Each object carries a digest of its content in its metadata."""

import base64
import hashlib
import json
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import xxhash

from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.files import digest_of, only_grows
from rank_runtime.record.folder import RunFolder
from rank_runtime.s3.content import BLOCK_BYTES, Content

_CREDENTIAL_KEYS = {
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
    "endpoint_url",
    "region_name",
}
_DIGEST_KEY = "xxh3-128"
_RETRY_DELAYS_S = (0.2, 1.0, 2.0)
# These come with status 400, although the request was sound: it was too slow, or was damaged on its way.
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch")
RUNS_FOLDER = "job_runs"


class StoreError(RepriseError):
    """A request to S3 has failed."""


class NoSuchObject(StoreError):
    """The object does not exist."""


def read_credentials(path: str | None) -> dict[str, str]:
    """Return boto3's settings from the JSON file `job.store.credentials`, or none if `path` is None."""
    if path is None:
        return {}
    try:
        fields = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        problem = (
            error.strerror if isinstance(error, OSError) else f"not JSON ({getattr(error, 'msg', 'binary')})"
        )
        raise BadInput(
            f"job.store.credentials={path}: {problem}. Name a JSON file, or leave the key out."
        ) from None
    if not isinstance(fields, dict) or not fields.keys() & _CREDENTIAL_KEYS:
        raise BadInput(f"job.store.credentials={path} holds none of {', '.join(sorted(_CREDENTIAL_KEYS))}.")
    return {key: str(value) for key, value in fields.items() if key in _CREDENTIAL_KEYS and value}


def _split(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _stored_digest(response: dict[str, Any]) -> str:
    return str({key.lower(): value for key, value in response["Metadata"].items()}.get(_DIGEST_KEY, ""))


def _delay_before_retry(attempts: int, response: Any = None, **_: Any) -> float | None:
    """Replaces boto3's own retries, with fixed delays."""
    is_transient = (
        response is None
        or response[0].status_code in (408, 429, 500, 502, 503, 504)
        or response[1].get("Error", {}).get("Code") in _TRANSIENT_CODES
    )
    return _RETRY_DELAYS_S[attempts - 1] if is_transient and attempts <= len(_RETRY_DELAYS_S) else None


def _keep_from_global_generator() -> None:
    """Give the libraries below boto3 a generator of their own. They draw from `random`, as when credentials expire."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("botocore", "s3transfer", "urllib3")) and vars(module).get("random") is random:
            vars(module)["random"] = random.SystemRandom()


def _add_checksum(params: dict[str, Any], **_: Any) -> None:
    """Add an MD5, the one checksum that all stores know, so that a body damaged in transit is refused."""
    body, digest = params["Body"], hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        digest.update(body)
    else:
        while block := body.read(1 << 20):
            digest.update(block)
        body.seek(0)
    params["ContentMD5"] = base64.b64encode(digest.digest()).decode()


class Store:
    """A thread-safe S3 client that takes s3:// addresses. Every failure is a StoreError that names the address."""

    def __init__(self, credentials_file: str | None) -> None:
        self._credentials_file, self._connecting = credentials_file, threading.Lock()
        self._connect(read_credentials(credentials_file))

    @property
    def _client(self) -> Any:
        """A session's token expires, and whoever renews it writes the file anew."""
        if "aws_session_token" in self._settings:
            with self._connecting, suppress(BadInput):  # The file may be half written.
                if (settings := read_credentials(self._credentials_file)) != self._settings:
                    self._connect(settings)
        return self._current

    def _connect(self, credentials: dict[str, str]) -> None:
        import boto3
        from botocore.config import Config

        settings = dict(credentials)
        endpoint = settings.pop("endpoint_url", None)
        config = Config(
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=32,
            # Some stores refuse the checksums that boto3 adds since 1.36, and others write them into the object.
            **{name: "when_required" for name in Config.OPTION_DEFAULTS if "_checksum_" in name},
        )
        with _as_store_error("S3"):
            session = boto3.Session(**settings)
            self.has_credentials = session.get_credentials() is not None
            client = session.client("s3", endpoint_url=endpoint, config=config)
        _keep_from_global_generator()
        client.meta.events.register("needs-retry.s3", _delay_before_retry)
        for operation in ("PutObject", "UploadPart"):
            client.meta.events.register(f"provide-client-params.s3.{operation}", _add_checksum)
        self._current, self._settings = client, credentials

    def put_bytes(self, url: str, content: bytes) -> str:
        digest = digest_of(content)
        with _as_store_error(url):
            self._client.put_object(**_split(url), Body=content, Metadata={_DIGEST_KEY: digest})
        return digest

    def put_content(self, url: str, content: Content) -> None:
        from boto3.s3.transfer import TransferConfig

        metadata = {"Metadata": {_DIGEST_KEY: content.digest}}
        with _as_store_error(url):
            if content.size < BLOCK_BYTES:
                self._client.put_object(**_split(url), Body=content.read(), **metadata)
                return
            if not content.was_masked and not only_grows(content.path):
                self._client.upload_file(str(content.path), **_split(url), ExtraArgs=metadata)
                return
            # An upload may have 10,000 parts.
            parts = TransferConfig(multipart_chunksize=max(BLOCK_BYTES, content.size // 9000))
            self._client.upload_fileobj(content, **_split(url), ExtraArgs=metadata, Config=parts)

    def abort_uploads(self, url: str) -> None:
        """Delete the parts of each upload to `url` that has not ended."""
        bucket, key = _split(url).values()
        with suppress(StoreError), _as_store_error(url):  # Not every key may list them.
            for upload in self._client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads", []):
                if upload["Key"] == key:
                    self._client.abort_multipart_upload(**_split(url), UploadId=upload["UploadId"])

    def get_bytes(self, url: str) -> bytes:
        with _as_store_error(url):
            content: bytes = self._client.get_object(**_split(url))["Body"].read()
        return content

    def get_file(self, url: str, path: Path) -> str:
        """Download the object to `path`, and return the digest that was stored with it."""
        from botocore.exceptions import BotoCoreError

        with _as_store_error(url):
            response = self._client.get_object(**_split(url))
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(response["Body"]) as body, suppress(BotoCoreError):
                if response["ContentLength"] < BLOCK_BYTES:
                    path.write_bytes(body.read())
                    return _stored_digest(response)
            # This takes several parts at once, and each again if it breaks off.
            self._client.download_file(**_split(url), Filename=str(path))
        return _stored_digest(response)

    def digest(self, url: str) -> str | None:
        """Return the digest stored with the object: empty if another tool wrote it, and None if it is missing."""
        try:
            with _as_store_error(url):
                return _stored_digest(self._client.head_object(**_split(url)))
        except NoSuchObject:
            return None

    def has(self, url: str, digest: str, size: int) -> bool:
        """True if the object is there with this size, and was stored with this digest."""
        with suppress(NoSuchObject), _as_store_error(url):
            response = self._client.head_object(**_split(url))
            return (_stored_digest(response), response["ContentLength"]) == (digest, size)
        return False

    def time_of(self, url: str) -> float:
        with _as_store_error(url):
            return float(self._client.head_object(**_split(url))["LastModified"].timestamp())

    def holds(self, url: str, digest: str) -> bool:
        """True if the object's content has `digest`. It downloads it, since metadata does not show damage at rest."""
        try:
            with _as_store_error(url):
                response, found = self._client.get_object(**_split(url)), xxhash.xxh3_128()
                for block in response["Body"].iter_chunks(1 << 20):
                    found.update(block)
        except NoSuchObject:
            return False
        return found.hexdigest() == _stored_digest(response) == digest

    def list(self, folder_url: str) -> dict[str, str]:
        """Return the ETag of each object below `folder_url`, by relative name."""
        location = _split(folder_url + "/")
        with _as_store_error(folder_url):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=location["Bucket"], Prefix=location["Key"]
            )
            objects = [each for page in pages for each in page.get("Contents", [])]
        return {each["Key"].removeprefix(location["Key"]): each["ETag"] for each in objects}

    def delete(self, url: str) -> None:
        # Amazon's store lets a missing object be deleted, and Google's answers 404.
        with suppress(NoSuchObject), _as_store_error(url):
            self._client.delete_object(**_split(url))


@contextmanager
def _as_store_error(url: str) -> Iterator[None]:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
        response: Any = getattr(error, "response", None) or {}
        is_missing = response.get("Error", {}).get("Code") in ("404", "NoSuchKey")
        raise (NoSuchObject if is_missing else StoreError)(f"{url}: {error}") from None


def job_url(record_url: str) -> str:
    """Return the job's prefix, given the address of one of its runs."""
    return record_url.rpartition(f"/{RUNS_FOLDER}/")[0]


class JobStore:
    """The user's `ctx.store`, for objects of their own.

    Addresses may begin with s3://rundir/ for the job's prefix, or s3://timestamps_rundir/ for the run's.
    """

    def __init__(self, store: Store, record_url: str, *, is_fenced: bool = False) -> None:
        self.store = store
        self._record_url, self._is_fenced = record_url, is_fenced
        self._aliases = {"s3://rundir": job_url(record_url), "s3://timestamps_rundir": record_url}

    @classmethod
    def of(cls, run: RunFolder, credentials_file: str | None) -> Self | None:
        address = run.facts.record or run.facts.store_address
        return cls(Store(credentials_file), address, is_fenced=run.facts.is_fenced) if address else None

    def put(self, url: str, content: bytes | str | Path) -> None:
        """Store bytes, text, or the file at a Path."""
        if isinstance(content, Path):
            self.store.put_content(self._write_url(url), Content(content))
        else:
            self.store.put_bytes(
                self._write_url(url), content.encode() if isinstance(content, str) else content
            )

    def get(self, url: str) -> bytes:
        return self.store.get_bytes(self._read_url(url))

    def exists(self, url: str) -> bool:
        return self.store.digest(self._read_url(url)) is not None

    def _write_url(self, url: str) -> str:
        """Return where to write. A fenced run writes only below its own record, so that its original's survive."""
        url = self._expand(url)
        is_shared = self._is_fenced and not url.startswith(f"{self._record_url}/")
        return f"{self._record_url}/outside/{url.removeprefix('s3://')}" if is_shared else url

    def _read_url(self, url: str) -> str:
        """Return where to read: a fenced run's own copy if it has written one, and otherwise the shared object."""
        own, shared = self._write_url(url), self._expand(url)
        return own if own == shared or self.store.digest(own) is not None else shared

    def _expand(self, url: str) -> str:
        if not url.startswith("s3://"):
            raise ValueError(f"{url!r} is no s3:// address. Try s3://timestamps_rundir/{url}")
        for alias, prefix in self._aliases.items():
            if url.startswith(alias + "/"):
                return prefix + url.removeprefix(alias)
        return url
