"""From a file's bytes to its text."""

import gzip
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlvr.data.text import BLOCK_BYTES, read_pieces
from rlvr.errors import RunError

ASCII_LINE = "How many pens are left?,12\n"

# Short, or unlike prose: a guess by statistics gets such texts wrong.
WESTERN = ["é", "é\n", "q,a\n€,½\n", "# ÀÉÎÕÜ ±°µ™\n", "“Größe” — naïve…\n", "¿Qué?;£3\n"]
OTHERS = ["", "ab", "😀", "🎉🎉,🎉\n", "问,答\n上,下\n", "한국어", "∑∫√≤→\n", "\x1b[0m─┼─\u200b\ue000", "Ã©"]


def read(folder, content):
    file = folder / "data"
    file.write_bytes(content)
    return "".join(read_pieces(file))


@pytest.mark.parametrize("text", [*WESTERN, *OTHERS, "# coding: cp1252\né\n"])
def test_utf8_stays_utf8(tmp_path, warnings_log, text):
    assert read(tmp_path, text.encode()) == text
    assert not warnings_log()


@settings(max_examples=300, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("😀上\n")
def test_any_text_comes_back_in_any_unicode_encoding(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp()
    assert read(folder, text.encode()) == text
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert read(folder, f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("start", ["q,a\n", '{"'])
def test_utf16_needs_no_byte_order_mark(tmp_path, encoding, start):
    for text in [*WESTERN, *OTHERS]:
        assert read(tmp_path, (start + text).encode(encoding)) == start + text


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_with_a_warning(tmp_path, warnings_log, text):
    assert read(tmp_path, text.encode("cp1252")) == text
    assert "read as Windows-1252" in warnings_log()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding, pack):
    text = ASCII_LINE * 100_000 + "Café?,€5\n" + ASCII_LINE * 1000
    assert read(tmp_path, pack(text.encode(encoding))) == text


@pytest.mark.parametrize("bytes_before_the_end", range(6))
def test_a_character_may_lie_across_two_blocks(tmp_path, bytes_before_the_end):
    text = "x" * (BLOCK_BYTES - bytes_before_the_end) + "😀问é\n"
    assert read(tmp_path, text.encode()) == text


def test_joined_files_lose_every_byte_order_mark(tmp_path):
    assert read(tmp_path, "é\n".encode("utf-8-sig") * 2) == "é\né\n"


def test_a_large_file_is_not_held_in_memory(tmp_path):
    file = tmp_path / "data"
    file.write_bytes(("x" * 1000 + "😀\n").encode() * 20_000)

    tracemalloc.start()
    lines = sum(1 for _ in read_pieces(file))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert lines == 20_000
    assert peak_bytes < file.stat().st_size / 10


UNREADABLE = {
    "a stray byte": ("Café?,1\n".encode() * 5000 + b"\xe9,2\n", "line 5001: this is broken"),
    "cut UTF-8": ("Café?,1\n😀".encode()[:-1], "line 2: this is broken"),
    "cut UTF-16": ("q,a\n1,2".encode("utf-16")[:-1], "line 2: this is broken"),
    "Shift JIS": ("q,a\n、,1\n".encode("shift_jis"), "is not text in UTF-8, UTF-16 or Windows-1252"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_file_is_refused_with_cause_and_cure(tmp_path, case):
    content, cause = UNREADABLE[case]
    with pytest.raises(RunError, match=f"{cause}.* Save .*UTF-8") as refusal:
        read(tmp_path, content)
    assert str(tmp_path / "data") in str(refusal.value)
