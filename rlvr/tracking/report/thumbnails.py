"""Small copies of a run's images, for a page that needs no other file."""

import base64
import io
from pathlib import Path

from rlvr.data.stored_images import stored_path
from rlvr.image_files import decode

LONGEST_EDGE = 448
QUALITY = 70


def thumbnail(run: Path, url: str) -> str | None:
    """Return a stored image as a data URL, or None if the user has cleared it away or damaged it."""
    path = stored_path(run, url)
    if not path:
        return None
    try:
        image = decode(path.read_bytes())
    except (OSError, SyntaxError):  # Pillow raises the second for a broken PNG.
        return None

    image.thumbnail((LONGEST_EDGE, LONGEST_EDGE))
    file = io.BytesIO()
    image.save(file, "WEBP", quality=QUALITY)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
