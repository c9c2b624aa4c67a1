"""Whether the bucket and W&B can be used."""

import os
import subprocess
import sys
import uuid

from prefect_reprise.doctor import Finding
from rank_runtime.config.schema import Job
from rank_runtime.s3.store import Store, StoreError
from rank_runtime.secrets import redact


def check_bucket(job: Job) -> Finding:
    """Put, get, delete and list an object."""
    if not job.store.url:
        return Finding("bucket", "skipped", "job.store.url is not set, so records stay local")
    store, url = Store(job.store.credentials), f"{job.store.url}/{job.path}/.probe-{uuid.uuid4().hex}"
    if not store.has_credentials:
        fix = "Set job.store.credentials, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        return Finding("bucket", "failed", f"there are no credentials for {job.store.url}", fix)
    try:
        digest = store.put_bytes(url, b"probe")
        is_intact = (store.get_bytes(url), store.digest(url)) == (b"probe", digest)
        store.delete(url)
        store.list(url)
    except StoreError as error:
        fix = "Check the address and the endpoint. The keys must allow put, get, list and delete."
        return Finding("bucket", "failed", str(error).replace(url, job.store.url), fix)
    if not is_intact:
        return Finding(
            "bucket", "failed", "an object came back changed", "Use a store that keeps user metadata."
        )
    return Finding("bucket", "ok", job.store.url)


def check_wandb(job: Job) -> Finding:
    """Log in from this machine."""
    if not job.wandb or job.debug:
        return Finding("W&B", "skipped", "it is off")
    if (mode := job.wandb.mode or os.environ.get("WANDB_MODE") or "online") != "online":
        return Finding("W&B", "skipped", f"it is {mode}")
    env = (
        os.environ
        | {"WANDB_MODE": mode}
        | ({"WANDB_BASE_URL": job.wandb.base_url} if job.wandb.base_url else {})
    )
    fix = "Run `wandb login`, and check job.wandb.base_url. Until then, runs are logged offline."
    argv = [
        sys.executable,
        "-P",
        "-c",
        "import sys, wandb; wandb.login(verify=True) or sys.exit('there is no key')",
    ]
    try:  # In a process of its own, since the client may retry for minutes.
        done = subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=job.wandb.timeout_s,
        )
    except subprocess.TimeoutExpired:
        return Finding("W&B", "failed", f"no answer within {job.wandb.timeout_s:g} s", fix)
    if done.returncode != 0:
        return Finding("W&B", "failed", redact(done.stderr.strip().rpartition("\n")[2]), fix)
    return Finding("W&B", "ok", "it accepts your key")
