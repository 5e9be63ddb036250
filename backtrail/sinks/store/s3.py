"""The blob store on MinIO or any S3."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from io import BytesIO
from urllib.parse import urlsplit

import urllib3
from minio import Minio
from minio.credentials.providers import ChainedProvider, EnvAWSProvider, IamAwsProvider
from minio.error import MinioException, S3Error

from backtrail.common.tls import tls_context
from backtrail.errors import InputError, ServiceError
from backtrail.settings import Settings
from backtrail.sinks.store.blobs import FIRST, PARALLEL_REQUESTS

_BUSY = (429, 500, 502, 503, 504)
_CONFLICT_WAITS_S = (0.05, 0.1, 0.2, 0.4, 0.8)
_SINGLE_PUT_BYTES = 1024**3  # above any bundle, so that an upload is never in parts


class S3Blobs:
    def __init__(self, settings: Settings) -> None:
        if not settings.s3_url:
            raise InputError("the fleet deployment needs an object store; set BACKTRAIL_S3_URL")
        address = urlsplit(settings.s3_url)
        self._place, self._bucket = address.netloc.rpartition("@")[2], settings.s3_bucket
        # The client's own pool waits 5 minutes and retries 5 times, which outlasts Kafka's poll interval.
        pool = urllib3.PoolManager(
            timeout=urllib3.Timeout(connect=3, read=20),
            retries=urllib3.Retry(2, backoff_factor=0.1, status_forcelist=_BUSY, respect_retry_after_header=False),
            ssl_context=tls_context(settings.ca_file) if address.scheme == "https" else None,
            maxsize=PARALLEL_REQUESTS,
        )
        secret = settings.s3_secret_key.get_secret_value() if settings.s3_secret_key else None
        role = IamAwsProvider(
            http_client=urllib3.PoolManager(timeout=5, retries=urllib3.Retry(2, status_forcelist=_BUSY))
        )
        ambient = None if settings.s3_access_key else ChainedProvider([EnvAWSProvider(), role])
        # On AWS the client builds the host from the region, so assume no region: it reads one from the host, or asks.
        is_aws = (address.hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn"))
        try:
            self._client = Minio(
                self._place,
                access_key=settings.s3_access_key,
                secret_key=secret,
                secure=address.scheme == "https",
                region=settings.s3_region or (None if is_aws else "us-east-1"),
                http_client=pool,
                credentials=ambient,
            )
        except ValueError as error:
            raise InputError(f"bad s3_* settings: {error}") from None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except S3Error as error:
            remedy = "run `backtrail init`" if error.code == "NoSuchBucket" else "check the s3_* settings"
            raise ServiceError(f"the object store at {self._place} refused: {error.code}; {remedy}") from None
        except (MinioException, urllib3.exceptions.HTTPError, OSError) as error:
            reason = getattr(error, "reason", None) or error
            if isinstance(reason, urllib3.exceptions.ResponseError):
                raise ServiceError(f"the object store at {self._place} is busy ({reason})") from None
            cause = (
                "its certificate is not trusted; see `ca_file`"
                if "CERTIFICATE_VERIFY" in str(reason)
                else type(reason).__name__
            )
            raise ServiceError(f"the object store at {self._place} cannot be reached ({cause})") from None
        except ValueError as error:
            if (
                "provider" in str(error).lower() or "credentials" in str(error).lower()
            ):  # a role's renewal may work later
                raise ServiceError(f"no credentials for the object store at {self._place}: {error}") from None
            raise InputError(f"bad s3_* settings: {error}") from None

    def exists(self) -> bool:
        with self._translated():
            return self._client.bucket_exists(self._bucket)

    def create(self) -> None:
        with self._translated():
            try:
                self._client.make_bucket(self._bucket)
            except S3Error as error:
                if error.code != "BucketAlreadyOwnedByYou":
                    raise

    def put(self, name: str, data: bytes) -> None:
        with self._translated():
            self._client.put_object(
                self._bucket, name, BytesIO(data), len(data), part_size=_SINGLE_PUT_BYTES, num_parallel_uploads=1
            )

    def put_new(self, name: str, data: bytes) -> bool | None:
        """A 409 says only that another request for the name was under way. That request may have failed, or deleted."""
        for wait_s in (0, *_CONFLICT_WAITS_S):
            time.sleep(wait_s)
            with self._translated():
                try:
                    # The client's public method would turn this header into user metadata.
                    self._client._put_object(self._bucket, name, data, {"If-None-Match": "*"})
                except S3Error as error:
                    if error.code == "PreconditionFailed":
                        return False
                    if error.code == "NotImplemented":
                        return None
                    if error.response.status != HTTPStatus.CONFLICT:
                        raise
                else:
                    return True
        raise ServiceError(f"the object store at {self._place} is busy (other writes keep conflicting with ours)")

    def get(self, name: str, max_bytes: int) -> bytes | None:
        with self._translated():
            try:
                response = self._client.get_object(self._bucket, name)
            except S3Error as error:
                if error.code == "NoSuchKey":
                    return None
                raise
            try:
                return response.read(min(max_bytes, int(response.headers.get("content-length", max_bytes))))
            finally:
                response.close()
                response.release_conn()

    def delete(self, name: str) -> None:
        with self._translated():
            self._client.remove_object(self._bucket, name)

    def objects(self, folder: str) -> Iterator[str]:
        with self._translated():
            for found in self._client.list_objects(self._bucket, folder, recursive=True):
                if found.size or not (found.object_name or "").endswith(FIRST):
                    yield found.object_name or ""

    def folders(self, prefix: str) -> Iterator[str]:
        with self._translated():
            for found in self._client.list_objects(self._bucket, prefix):
                if found.is_dir:
                    yield (found.object_name or "").rstrip("/").rpartition("/")[2]
