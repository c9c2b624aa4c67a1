"""Keeping a fenced rank's own S3 clients from the objects of other runs."""

import errno
from types import ModuleType
from typing import Any

import wrapt

from rank_runtime.fence.refusals import explain
from rank_runtime.outputs.journal import Journal, Kind, is_within


def install(journal: Journal, writable: list[str]) -> None:
    """Make every client of botocore, which boto3 and s3fs use, refuse writes that are not below `writable`."""
    allowed = {address.rstrip("/") for address in writable}

    def check(params: dict[str, Any], model: Any, **_: Any) -> None:
        if model.http["method"] in ("GET", "HEAD") or model.name == "SelectObjectContent":
            return
        for each in params.get("Delete", {}).get("Objects", [params]):
            if not is_within(address := f"s3://{params.get('Bucket')}/{each.get('Key', '')}", allowed):
                journal.add(Kind.REFUSED, address)
                raise PermissionError(errno.EACCES, explain(address))

    def register(handlers: ModuleType) -> None:
        handlers.BUILTIN_HANDLERS.append(("before-parameter-build.s3", check))

    wrapt.register_post_import_hook(register, "botocore.handlers")
