"""Remove from the report what names the user or the site: secrets, paths, and user and host names."""

import getpass
import math
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LONGEST_TEXT = 500

SECRET_NAME = re.compile(
    r"(^|_)(\w*KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|JWT|AUTH)(_|$)", re.IGNORECASE
)
URL = re.compile(r"\b[a-z][a-z0-9+]*://(?!127\.0\.0\.1[:/])[^\s'\"]+")
ABSOLUTE_PATH = re.compile(r"(?<![\w./)<>])(?:/[^\s/'\":,;()\[\]]+){2,}/?")
ADDRESS = re.compile(r"(?<![\w.=-])(?!127\.0\.0\.1)(?:\d{1,3}\.){3}\d{1,3}(?![\w.]\w)")
BEARER = re.compile(r"(?<=Bearer )\S+")


def is_secret(variable: str) -> bool:
    """Tell by its name whether an environment variable may hold a secret."""
    return bool(SECRET_NAME.search(variable))


def scrubbed(value: Any) -> Any:
    """Return a copy of a JSON value that is safe to send."""
    if isinstance(value, dict):
        return {key: scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [scrubbed(item) for item in value]
    if isinstance(value, str):
        return _scrub(value)[:LONGEST_TEXT]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN.
    return value


def _scrub(text: str) -> str:
    """Scrub one string."""
    for name, secret in os.environ.items():
        if is_secret(name) and len(secret) >= 6:  # Shorter ones are switches such as 1 and true.
            text = text.replace(secret, "<secret>")
    text = BEARER.sub("<secret>", text)
    text = URL.sub("<url>", text)
    text = ADDRESS.sub("<address>", text)

    # These two go first and as plain text, since they may have spaces in them.
    text = text.replace(f"{ROOT}/", "")
    home = str(Path.home())
    if len(home) > 1:
        text = text.replace(home, "/home/user")
    text = ABSOLUTE_PATH.sub(_shorten, text)

    for name, label in _names().items():
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", label, text)
    return text


def _shorten(match: re.Match[str]) -> str:
    """Keep of a path what a traceback needs: the file within its package, or else the file's name."""
    path = match[0]
    if "site-packages/" in path:
        return path.partition("site-packages/")[2]
    return f".../{Path(path).name}" if Path(path).suffix else "<folder>"


def _names() -> dict[str, str]:
    """Return the host's and the user's names, with what stands for each."""
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # A container may have no name for its user.
        names[getpass.getuser()] = "<user>"
    return {name: label for name, label in names.items() if name and name != "root"}
