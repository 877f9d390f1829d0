"""A run's images in Langfuse, which keeps each file once, and shows it wherever a trace refers to it."""

import base64
import hashlib
import logging
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from langfuse.api import LangfuseAPI, MediaContentType
from langfuse.api.core import ApiError

from rlvr.content import url_of
from rlvr.data.stored_images import stored_path
from rlvr.image_files import plain

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 60
MEDIA_ID_CHARACTERS = 22
REMEMBERED_FILES = 4096


class MediaFile(NamedTuple):
    """An image as it is uploaded."""

    path: Path
    media_type: str
    length: int
    sha256: str
    """In base64."""

    @property
    def reference(self) -> str:
        """The text by which a trace refers to it. The server derives the same id from the hash."""
        media_id = self.sha256.replace("+", "-").replace("/", "_")[:MEDIA_ID_CHARACTERS]
        return f"@@@langfuseMedia:type={self.media_type}|id={media_id}|source=base64_data_uri@@@"


class Media:
    """Uploads the images of one run directory."""

    def __init__(self, run: Path, api: LangfuseAPI) -> None:
        self._run = run
        self._api = api
        self._file_of = lru_cache(REMEMBERED_FILES)(self._describe)
        self._has_failed = False

    def referenced(self, messages: Any, files: set[MediaFile]) -> Any:
        """Copy stored messages with Langfuse's reference for each image, and add its file to `files`."""
        if not isinstance(messages, list):
            return messages

        def rewritten(part: Any) -> Any:
            file = self._file_of(str(url_of(part)))
            if not file:
                return part
            files.add(file)
            return part | {"image_url": {"url": file.reference}}

        return [
            message | {"content": list(map(rewritten, message["content"]))}
            if isinstance(message.get("content"), list)
            else message
            for message in messages
        ]

    def upload(self, files: set[MediaFile], **owner: str) -> None:
        """Link images to a trace or to a data set's item, and upload those that the server lacks.

        The files go to a bucket of their own, which a self-hosted Langfuse often lacks or hides. That must
        not keep the traces back.
        """
        try:
            for file in [] if self._has_failed else sorted(files):
                self._upload(file, owner)
        except (ApiError, httpx.HTTPError, OSError) as error:
            self._has_failed = True
            reason = f"status {error.status_code}" if isinstance(error, ApiError) else type(error).__name__
            log.warning(
                f"Langfuse takes no images ({reason}), so its traces lack them. Check that its media storage "
                "is set up, and that this machine can reach it."
            )

    def _upload(self, file: MediaFile, owner: dict[str, Any]) -> None:
        """Link one image, and upload it if the server asks for it."""
        answer = self._api.media.get_upload_url(
            content_type=MediaContentType(file.media_type),
            content_length=file.length,
            sha256hash=file.sha256,
            field="input",
            **owner,
        )
        if not answer.upload_url:
            return

        headers = {"Content-Type": file.media_type}
        if (
            "storage.googleapis.com" not in answer.upload_url
        ):  # Azure and S3 each need one. Google takes none.
            headers |= {"x-ms-blob-type": "BlockBlob", "x-amz-checksum-sha256": file.sha256}
        _, data = plain(file.path.read_bytes())
        # The URL is signed, and the bucket is not told the project's keys.
        response = httpx.put(answer.upload_url, content=data, headers=headers, timeout=UPLOAD_SECONDS)
        response.raise_for_status()
        self._api.media.patch(
            answer.media_id, uploaded_at=datetime.now(UTC), upload_http_status=response.status_code
        )

    def _describe(self, url: str) -> MediaFile | None:
        """Return the file of a stored message's URL, or None if the run no longer has it whole."""
        path = stored_path(self._run, url)
        if not path:
            return None
        try:
            media_type, data = plain(path.read_bytes())
        except (OSError, SyntaxError):
            return None
        return MediaFile(
            path, media_type, len(data), base64.b64encode(hashlib.sha256(data).digest()).decode()
        )
