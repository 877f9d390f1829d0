"""Unpack LiveCodeBench's private tests: a text of JSON, pickled, compressed and written in base64.

Loading a pickle can run any code, so this only reads the text out of it.
"""

import base64
import pickletools
import zlib

MAX_UNPACKED_BYTES = 2**30
FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
"""The opcodes that a pickle has around a text."""


def unpacked(packed: str) -> str:
    """Return the JSON of the tests, or raise a `ValueError`."""
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_UNPACKED_BYTES)
    except zlib.error as error:
        raise ValueError("private_test_cases is neither JSON nor compressed") from error

    content = [step for step in pickletools.genops(pickled) if step[0].name not in FRAMING]
    match content:
        case [(opcode, str(text), _)] if "UNICODE" in opcode.name:
            return text
    raise ValueError("private_test_cases is a pickle of something other than a text")
