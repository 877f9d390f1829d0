"""Take the images out of a request, in any of the three APIs, before the rest of it is read.

Each becomes the same short part, whose URL stands for an `Image`. So no episode keeps a copy of the base64
that its agent sends with every turn, and equal images are known again however they were sent.

A request is not always the user's own words: an agent may pass on a path or a URL that the policy wrote. So
those are read only under `rollout.image_sources`.
"""

import asyncio
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import xxhash
from pydantic_core import from_json
from yarl import URL

from rlvr.content import image_part, is_image_part, source_of
from rlvr.errors import first_line
from rlvr.image_files import MAX_FILE_BYTES, ImageError
from rlvr.images import URL_SCHEME, Image, check_pixels
from rlvr.rollout.protocol import RequestError

FETCH_SECONDS = 60
NESTING_KEYS = ("messages", "input", "content", "output")
"""Where the three APIs have their messages, their parts, and the parts of a tool's result."""

_HAS_IMAGE = re.compile(rb'"(?:image|image_url|input_image)"')
"""JSON escapes the quotes within a text, so this is a key or a type."""


class ImageSources:
    """Loads the images that requests name.

    Args:
        allowed: `rollout.image_sources`.
        max_pixels: `data.max_image_pixels`.
    """

    def __init__(self, allowed: Sequence[str], max_pixels: int) -> None:
        self._urls = [URL(source) for source in allowed if _is_web(source)]
        self._folders = [Path(source).expanduser().resolve() for source in allowed if not _is_web(source)]
        self._max_pixels = max_pixels

    async def load(self, url: str) -> Image:
        """Return the image of a URL or a path. That takes milliseconds, so a thread does it."""
        if url.startswith(URL_SCHEME):
            image = Image.of(url)
        elif url[:5].lower() == "data:":
            image = await asyncio.to_thread(Image.of, url)
        elif _is_web(url):
            image = await asyncio.to_thread(Image.of, await self._fetch(url))
        else:
            image = await asyncio.to_thread(self._read, url)
        check_pixels(image, self._max_pixels)
        return image

    def _read(self, url: str) -> Image:
        """Read a file, if it is in an allowed folder once its links and `..` are followed."""
        path = _real_path(url) if self._folders else None
        if path and any(path.is_relative_to(folder) for folder in self._folders):
            return Image.of(path)
        raise _not_allowed(url, "its folder")

    async def _fetch(self, text: str) -> bytes:
        """Download a file, if it is under an allowed URL. A redirect could lead anywhere, and is an error."""
        try:
            url = URL(text)
            is_allowed = any(_is_under(url, allowed) for allowed in self._urls)  # This decodes the host.
        except ValueError:
            raise _not_allowed(text, "the start of its URL") from None
        if not is_allowed:
            raise _not_allowed(text, "the start of its URL")

        data = bytearray()
        try:
            timeout = aiohttp.ClientTimeout(total=FETCH_SECONDS)
            async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as reply:
                if reply.status != 200:
                    raise ImageError(f"The image {text[:100]} gave the status {reply.status}. Mend its URL.")
                async for chunk in reply.content.iter_any():
                    data += chunk
                    if len(data) > MAX_FILE_BYTES:
                        raise ImageError(f"The image {text[:100]} has over {MAX_FILE_BYTES >> 20} MiB.")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ImageError(f"The image {text[:100]} cannot be fetched ({first_line(error)}).") from None
        return bytes(data)


class RequestImages:
    """The images of one episode's requests.

    Args:
        sources: The gateway's.
        on_unread: Is told the fields of an image that the gateway does not act on.
    """

    def __init__(self, sources: ImageSources, on_unread: Callable[[dict[str, Any]], None]) -> None:
        self._sources = sources
        self._on_unread = on_unread
        self._loaded: dict[bytes, Image] = {}
        """By a hash of the URL. Every request brings the images of all the turns before it again."""
        self._in_order = asyncio.Lock()  # Parallel calls get their seeds in the order in which they came.

    async def shortened(self, body: bytes) -> bytes | dict[str, Any]:
        """Return a request's fields with a short part for each image."""
        try:
            fields = from_json(body)
        except ValueError:
            return body  # Its reader says what is wrong.
        if not isinstance(fields, dict):
            return body

        async with self._in_order:
            await self._shorten_within(fields, "")
        return fields

    async def _shorten_within(self, holder: dict[str, Any], place: str) -> None:
        """Replace the images in a request, a message or a tool's result."""
        for key in NESTING_KEYS:
            items = holder.get(key)
            for index, item in enumerate(items if isinstance(items, list) else []):
                if key != "messages" and is_image_part(item):
                    holder[key][index] = image_part(await self._image(item, f"{place}{key}.{index}"))
                elif isinstance(item, dict):
                    await self._shorten_within(item, f"{place}{key}.{index}.")

    async def _image(self, part: dict[str, Any], place: str) -> Image:
        """Return the image of a part, or refuse the request."""
        url = source_of(part)
        if not isinstance(url, str) or not url:
            raise RequestError(f"{place}: the image has no URL. Send it as a data URL.", "invalid_image")
        details = part["image_url"] if isinstance(part.get("image_url"), dict) else part
        self._on_unread({"image_url.detail": details.get("detail")})

        key = xxhash.xxh3_128_digest(url.encode(errors="replace"))
        if key in self._loaded:
            return self._loaded[key]
        try:
            image = await self._sources.load(url)
        except ImageError as error:
            raise RequestError(f"{place}: {error}", "invalid_image") from error
        if url.startswith(
            ("data:", URL_SCHEME)
        ):  # A file or a page may show something else in the next turn.
            self._loaded[key] = image
        return image


def may_have_images(body: bytes) -> bool:
    """Tell, without parsing it, whether a request may have an image."""
    return b"image" in body and bool(_HAS_IMAGE.search(body))


def _is_web(url: str) -> bool:
    """Tell whether a text is a URL to download."""
    return url[:8].lower().startswith(("http://", "https://"))


def _real_path(url: str) -> Path | None:
    """Return where a path or a `file:` URL leads, or None if it is malformed or its links form a loop."""
    try:
        return Path(unquote(urlsplit(url).path) if url.startswith("file:") else url).resolve()
    except (OSError, RuntimeError, ValueError):
        return None


def _is_under(url: URL, allowed: URL) -> bool:
    """Tell whether a URL has an allowed one's scheme, host and port, and lies within its path."""
    is_same_server = (url.scheme, url.host, url.port) == (allowed.scheme, allowed.host, allowed.port)
    start = f"{allowed.path.rstrip('/')}/"
    paths = (url.path, posixpath.normpath(url.path))  # A server may or may not follow an escaped `../`.
    return is_same_server and all(f"{path}/".startswith(start) for path in paths)


def _not_allowed(url: str, what: str) -> ImageError:
    """Return the error for a path or a URL that the config does not allow."""
    return ImageError(
        f"The gateway does not read the image {url[:100]!r}. "
        f"Send it as a data URL, or add {what} to rollout.image_sources."
    )
