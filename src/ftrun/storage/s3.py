"""S3 and stores like it: one configured client, transfers that are checked, and failures in plain words."""

import base64
import errno
import hashlib
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NotRequired, TypedDict
from urllib.parse import urlsplit

from aiohttp import ClientError as TransportError
from botocore import exceptions as boto
from botocore.handlers import add_expect_header
from botocore.parsers import ResponseParserError
from botocore.utils import is_valid_endpoint_url, is_valid_ipv6_endpoint_url
from s3fs import S3FileSystem

from ftrun import console
from ftrun.errors import FtrunError, UserError
from ftrun.storage.fence import before_changing
from ftrun.storage.files import read_json, replacement_for, write_json
from ftrun.storage.leases import exclusive

PART_BYTES = 16 * 2**20
MOST_PARTS = 10_000
PARTS_AT_ONCE = 8
ATTEMPTS = 6
# A request is given up after this many silences of this length.
SILENCES, SILENT_SECONDS = 3, 30.0
SLOWEST_BYTES_A_SECOND = 40_000
CHANGING = ("put_object", "delete_object", "complete_multipart_upload")
SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
BAD_CREDENTIALS = (PermissionError, boto.NoCredentialsError, boto.PartialCredentialsError, boto.ProfileNotFound)
FAILURES = (OSError, boto.BotoCoreError, boto.ClientError, TransportError, ResponseParserError)


def endpoint() -> str | None:
    names = ("S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    return next((value for name in names if (value := os.environ.get(name, "").strip())), None)


def filesystem() -> S3FileSystem:
    """A client for the environment as it is now. Use it inside `explained`."""
    variables = frozenset(item for item in os.environ.items() if item[0].startswith(("AWS_", "S3_")))
    return _connect(variables, os.getpid())


@lru_cache(maxsize=4)
def _connect(_variables: frozenset[tuple[str, str]], _process: int) -> S3FileSystem:
    if url := endpoint():
        _check_endpoint(url)
    attempts = os.environ.get("AWS_MAX_ATTEMPTS", "").strip() or str(ATTEMPTS)
    if not attempts.isdecimal() or int(attempts) < 1:
        raise UserError(f"AWS_MAX_ATTEMPTS: {attempts!r} is not a whole number from 1.")
    client = S3FileSystem(
        endpoint_url=url,
        use_listings_cache=False,
        skip_instance_cache=True,
        fixed_upload_size=True,
        client_kwargs={"region_name": os.environ.get("AWS_REGION") or None},
        config_kwargs={
            "connect_timeout": 10,
            "read_timeout": SILENT_SECONDS,
            "max_pool_connections": 32,
            "retries": {"mode": "standard", "total_max_attempts": int(attempts)},
            # Some stores reject botocore's default trailing checksums, and some store them as content.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        },
    )
    client.retries = 2  # s3fs's own retries multiply botocore's
    events = client.connect().meta.events
    events.register_first("needs-retry.s3", silences.count)
    events.unregister("before-call.s3", add_expect_header)  # no timeout covers the wait for "100 Continue"
    return client


def _check_endpoint(url: str) -> None:
    """The message never repeats it, as it may hold a password."""
    named = "S3_ENDPOINT_URL or AWS_ENDPOINT_URL"
    if "@" in url:
        raise UserError(f"{named} holds a user or password.\nPut them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    with suppress(ValueError):
        has_host = is_valid_endpoint_url(url) or is_valid_ipv6_endpoint_url(url)
        if has_host and re.fullmatch(r"https?://[^\s?#]+", url) and urlsplit(url).port != 0:
            return
    raise UserError(f"{named} is not a URL. Use a form such as https://HOST:9000.")


class NoAnswerError(boto.BotoCoreError):
    fmt = "the store does not answer"


class Silences:
    """Each retry of a silent store costs a whole timeout, so there are fewer of them, and the user is told."""

    told = False
    last_answer = 0.0  # by the monotonic clock

    def count(self, request_dict: dict[str, Any], caught_exception: Exception | None, **_: object) -> None:
        if caught_exception is None:
            self.told, self.last_answer = False, time.monotonic()
        elif isinstance(caught_exception, boto.ReadTimeoutError):
            so_far = request_dict["context"]["silences"] = request_dict["context"].get("silences", 0) + 1
            if so_far >= SILENCES:
                raise NoAnswerError
            if not self.told:
                self.told = True
                where = _without_secrets(f" at {endpoint()}" if endpoint() else "")
                console.warn(f"S3{where} has not answered for {SILENT_SECONDS:g} s. Trying again.")


silences = Silences()


@contextmanager
def explained(uri: str) -> Iterator[None]:
    """Turn the store's failures into messages. What the user must mend is a UserError."""
    try:
        yield
    except FAILURES as problem:
        if isinstance(problem, OSError) and (problem.filename or problem.errno in (errno.ENOSPC, errno.EDQUOT)):
            raise  # the local disk's failure, not the store's
        where = _without_secrets(f"{uri} at {endpoint()}" if endpoint() else uri)
        reason = _without_secrets(" ".join(str(problem).split()) or type(problem).__name__).rstrip(".")
        if isinstance(problem, TimeoutError):
            reason = NoAnswerError.fmt
        response = getattr(problem.__cause__ or problem, "response", None)
        code = str(response.get("Error", {}).get("Code")) if isinstance(response, dict) else ""
        if isinstance(problem, BAD_CREDENTIALS) or "Token" in code:
            raise UserError(
                f"{where}: access was refused ({reason}).\n"
                "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what the bucket allows them."
            ) from None
        if code in ("NoSuchBucket", "InvalidBucketName") or isinstance(problem, boto.ParamValidationError):
            raise UserError(f"{where}: there is no bucket {split(uri)[0]}.\nCreate it, or check its name.") from None
        if isinstance(problem, boto.InvalidRegionError):
            raise UserError(f"{reason}.\nCheck AWS_REGION and AWS_DEFAULT_REGION.") from None
        if isinstance(problem, FileNotFoundError):
            raise UserError(f"{where} does not exist.") from None
        raise FtrunError(f"{where}: {reason}.\nCheck the network and S3_ENDPOINT_URL.") from None


def _without_secrets(text: str) -> str:
    for name in SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "")) >= 6:
            text = text.replace(secret, "***")
    return re.sub(r"(https?://)[^/\s@]+@", r"\1***@", text)


def split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _call(method: str, uri: str, **options: Any) -> Any:
    if method in CHANGING:
        before_changing(uri)
    bucket, key = split(uri)
    return filesystem().call_s3(method, Bucket=bucket, Key=key, **options)


def _send(method: str, uri: str, data: bytes, **options: Any) -> str:
    """Returns the ETag. With Content-MD5, which every store knows, the server refuses bytes that changed on the way."""
    md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
    # The read timeout starts only once the body is sent, which a store that reads nothing never lets happen.
    timeout = (SILENCES + 1) * SILENT_SECONDS + len(data) / SLOWEST_BYTES_A_SECOND
    return _call(method, uri, Body=data, ContentMD5=md5, timeout=timeout, **options).get("ETag")


class Listed(TypedDict):
    size: int
    ETag: NotRequired[str]
    LastModified: NotRequired[datetime]


def list_objects(uri: str) -> dict[str, Listed]:
    """The objects under a prefix, by relative name."""
    prefix = uri.removeprefix("s3://").rstrip("/") + "/"
    with explained(uri):
        # Given as a path, an empty prefix is also looked up as an object, which keys limited to it may not do.
        found = filesystem().find(split(prefix)[0], prefix=split(prefix)[1], detail=True)
    return {key.removeprefix(prefix): info for key, info in found.items() if key.startswith(prefix) and key[-1] != "/"}


def stored_as(uri: str) -> tuple[int, str | None] | None:
    """An object's size, and the SHA-256 that it was uploaded with; None if there is no such object."""
    with explained(uri), suppress(FileNotFoundError):
        try:
            head = _call("head_object", uri)
        except PermissionError:
            # AWS tells only keys that may list the whole bucket that an object is missing.
            folder, _, name = uri.rpartition("/")
            if name in list_objects(folder):
                raise
            return None
        return head["ContentLength"], {name.lower(): text for name, text in head["Metadata"].items()}.get("sha256")
    return None


def write_bytes(uri: str, content: bytes) -> None:
    with explained(uri):
        _send("put_object", uri, content)


def remove(uri: str) -> None:
    with explained(uri), suppress(FileNotFoundError):
        _call("delete_object", uri)


def check_writable(uri: str) -> None:
    trial = f"{uri.rstrip('/')}/.ftrun-trial-{uuid.uuid4().hex}"
    with explained(uri):
        _send("put_object", trial, b"ftrun")
        _call("delete_object", trial)


def upload_file(
    path: Path, uri: str, advance: Callable[[int], object] | None = None, *, sha256: str | None = None
) -> None:
    """Store `path` as the object `uri`, whole or not at all. `sha256` is kept with it, for `stored_as`."""
    size, metadata = path.stat().st_size, {"sha256": sha256} if sha256 else {}
    advance = advance or (lambda _: None)
    with explained(uri):
        if size <= PART_BYTES:
            _send("put_object", uri, path.read_bytes(), Metadata=metadata)
            advance(size)
        else:
            _upload_parts(path, uri, metadata, advance)
    stored = stored_as(uri)
    if stored is None or stored[0] != size:
        found = f"{stored[0]:,} bytes" if stored else "nothing"
        raise FtrunError(f"{uri}: {size:,} bytes were sent, but the store holds {found}. Upload it again.")


def _upload_parts(path: Path, uri: str, metadata: dict[str, str], advance: Callable[[int], object]) -> None:
    size = path.stat().st_size
    part_bytes = max(PART_BYTES, math.ceil(size / MOST_PARTS))
    upload = _call("create_multipart_upload", uri, Metadata=metadata)["UploadId"]

    def send(index: int) -> dict[str, int | str]:
        with path.open("rb") as file:
            file.seek(index * part_bytes)
            data = file.read(part_bytes)
        etag = _send("upload_part", uri, data, UploadId=upload, PartNumber=index + 1)
        advance(len(data))
        return {"PartNumber": index + 1, "ETag": etag}

    try:
        # When a part fails, `map` cancels those that have not begun.
        with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            parts = list(pool.map(send, range(math.ceil(size / part_bytes))))
        _call("complete_multipart_upload", uri, UploadId=upload, MultipartUpload={"Parts": parts})
    except BaseException:
        # Abandoned parts are billed. If the store is gone, the first failure is the one to report.
        with suppress(*FAILURES):
            _call("abort_multipart_upload", uri, UploadId=upload)
        raise


def download_file(uri: str, path: Path) -> None:
    with replacement_for(path) as partial:
        with explained(uri):
            size = _call("head_object", uri)["ContentLength"]
            filesystem().get_file(uri, str(partial), chunksize=PART_BYTES)
        if partial.stat().st_size != size:
            raise FtrunError(f"{uri} changed or was cut short while it was downloaded. Try again.")


def download_folder(uri: str, folder: Path, wanted: Callable[[str], bool]) -> None:
    """Bring `folder` up to date with the `wanted` objects under `uri`. Processes that share it take turns."""
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / ".ftrun-download.json"
    with exclusive(folder / ".ftrun-download.lock", str(folder), wait=True):
        objects = list_objects(uri)
        if not objects:
            raise UserError(f"{uri} holds no files. Check the bucket and the prefix.")
        versions = {name: [info["size"], info.get("ETag")] for name, info in objects.items()}
        held = read_json(record) if record.exists() else {}
        outdated = [name for name in held if held[name] != versions.get(name)]
        for path in [*folder.rglob(".*.partial"), *(folder / name for name in outdated)]:
            path.unlink(missing_ok=True)
        held = {name: version for name, version in held.items() if (folder / name).is_file()}
        missing = [name for name in objects if wanted(name) and name not in held]
        if outside := [name for name in missing if name.startswith("/") or ".." in name.split("/")]:
            raise UserError(f"{uri} holds {outside[0]!r}, which would land outside its folder. Rename that object.")
        if not missing:
            return
        with console.progress("downloading", sum(objects[name]["size"] for name in missing), unit="bytes") as advance:
            for name in missing:
                # Recorded first: a file that is there is whole, and one that is not gets fetched next time.
                (folder / name).unlink(missing_ok=True)
                held[name] = versions[name]
                write_json(record, held)
                download_file(f"{uri.rstrip('/')}/{name}", folder / name)
                advance(objects[name]["size"])
