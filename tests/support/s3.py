"""A real S3 server on loopback."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

from tests.support.waiting import free_ports, wait_for

BUCKET = "records"


def find_minio():
    return shutil.which("minio", path=f"{Path(__file__).parents[2]}/.tools/bin:{os.environ['PATH']}")


class S3:
    def __init__(self, folder):
        import boto3

        self._folder = folder
        folder.chmod(0o755)
        (self.port,) = free_ports(1)
        self.settings = {
            "aws_access_key_id": f"user-{secrets.token_hex(6)}",
            "aws_secret_access_key": f"key-{secrets.token_hex(12)}",
            "endpoint_url": f"http://127.0.0.1:{self.port}",
            "region_name": "us-east-1",
        }
        self.credentials = folder / "credentials.json"
        self.credentials.write_text(json.dumps(self.settings))
        self.client = boto3.client("s3", **self.settings)

    def start(self):
        env = {
            "MINIO_ROOT_USER": self.settings["aws_access_key_id"],
            "MINIO_ROOT_PASSWORD": self.settings["aws_secret_access_key"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self._folder),
        }
        argv = [find_minio(), "server", self._folder / "data", "--address", f"127.0.0.1:{self.port}"]
        with open(self._folder / "minio.out", "ab") as log:
            self._process = subprocess.Popen(argv, env=env, stdout=log, stderr=log)
        wait_for(self._is_ready, "minio")
        with suppress(self.client.exceptions.BucketAlreadyOwnedByYou):
            self.client.create_bucket(Bucket=BUCKET)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def overrides(self):
        """For a prefix that no other test uses."""
        return [
            f"job.store.url=s3://{BUCKET}/{secrets.token_hex(4)}",
            f"job.store.credentials={self.credentials}",
        ]

    def variables(self):
        """For boto3's own chain of credentials."""
        names = {"endpoint_url": "AWS_ENDPOINT_URL", "region_name": "AWS_DEFAULT_REGION"}
        return {names.get(key, key.upper()): value for key, value in self.settings.items()}

    def listing(self, url):
        """Each object below `url`, by relative name."""
        prefix = _key(url) + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return {each["Key"].removeprefix(prefix): each for page in pages for each in page.get("Contents", [])}

    def read(self, url):
        return self.client.get_object(Bucket=BUCKET, Key=_key(url))["Body"].read()

    def write(self, url, content, **options):
        self.client.put_object(Bucket=BUCKET, Key=_key(url), Body=content, **options)

    def delete(self, url):
        self.client.delete_object(Bucket=BUCKET, Key=_key(url))

    def _is_ready(self):
        with suppress(OSError), urlopen(f"{self.settings['endpoint_url']}/minio/health/cluster", timeout=5):
            return True


def _key(url):
    return url.removeprefix(f"s3://{BUCKET}/")
