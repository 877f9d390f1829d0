"""Files as people save them."""

import csv
import gzip
import io
import json
import time

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlvr.data.sources import read_part
from rlvr.errors import RunError

PAIRS = [('Café, "Zoë"; how\nmany?', "047"), ("Cost in €?", "1,080"), ("Half of 7?", "3.5"), ("Land?", "NA")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), pairs=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def read(folder, content):
    file = folder / "data"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_part("data.train", {"file": str(file)}).tasks)


def read_pairs(folder, content):
    return [(task.prompt, task.reference) for task in read(folder, content)]


TEXTS = {
    "jsonl": JSONL,
    "blank lines": "\n\n" + JSONL.replace("}\n", "}\n \n"),
    "number": JSONL.replace('"3.5"', "3.5"),
    "keys in another case": JSONL.replace("question", "Question").replace("answer", "ANSWER"),
    "list": json.dumps(ROWS, ensure_ascii=False),
    "indented": json.dumps(ROWS, indent=2),
    "wrapped": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "csv": table(),
    "tsv": table("\t"),
    "semicolons": table(";"),
    "excel hint": "sep=;\n" + table(";"),
    "title": "Questions, spring term,\n,\n" + table(),
    "headers": table(header=(" Question ", "Final Answer")),
    "empty rows": table().replace("Half", ",\n\nHalf") + ",\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("form", TEXTS)
def test_the_same_tasks_however_a_file_is_saved(tmp_path, form, encoding):
    for text in (TEXTS[form], TEXTS[form].replace("\n", "\r\n"), TEXTS[form].rstrip()):
        for content in (text.encode(encoding), gzip.compress(text.encode(encoding))):
            assert read_pairs(tmp_path, content) == PAIRS


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet(tmp_path, pack):
    assert read(tmp_path, pack(parquet(ROWS))) == read(tmp_path, JSONL)


def test_parquet_gives_plain_values_and_no_keys_of_other_rows(tmp_path):
    prompts = [[{"role": "user", "content": name, "arguments": {name: 1}}] for name in "ab"]
    rows = [{"prompt": prompt, "answer": 7} for prompt in prompts]
    assert read_pairs(tmp_path, parquet(rows)) == [(prompt, "7") for prompt in prompts]


# Cells are stripped, so each has a letter at both ends.
CELLS = st.text('ab ,;\t|"\n\u2028é', max_size=8).map("x{}y".format)


@settings(max_examples=200, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"))
def test_any_cells_come_back(tmp_path_factory, pairs, delimiter):
    assert read_pairs(tmp_path_factory.getbasetemp(), table(delimiter, pairs=pairs)) == pairs


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "has no tasks"),
        (JSONL + '\n{"question": ', "line 6: the row is not JSON"),
        (JSONL.replace("047", '0"47'), "line 1: the row is not JSON"),
        (json.dumps(ROWS, indent=1)[:-2], "the list never ends"),
        ("[1]", "line 1: the row is not a JSON object"),
        ('{"question": "a", "answer": 1, "answer": 2}', "line 1: the key 'answer' is there twice"),
        ('{"question": "a", "answer": 1, "Answer": 2}', "line 1: the row has both"),
        ('{"text": "a", "answer": 1}', "line 1: the row has no prompt"),
        ('{"question": "a", "answer": "so\\n#### "}', "line 1: there is no reference"),
        ('{"question": "\\ud83d", "answer": 1}', "line 1: the prompt has half of a character"),
        (JSONL.encode() + JSONL.encode("cp1252"), "line 5: this is broken, or in another encoding"),
        ("question,answer\na,1\nCost?,1,080\n", "line 3: the row has 3 cell"),
        ("question,answer\na,1\nTotal\n", "line 3: the row has 1 cell"),
        ('question,answer\n"a,1\nb,2\n', "line 2: a quote is not closed"),
        ("question,answer,Answer\na,1,2\n", "line 1: two columns are named"),
        ("a,1\nb,2\n", "line 1: 'a,1' is no header"),
        (gzip.compress(JSONL.encode())[:-20], "gzip data is broken"),
        (parquet(ROWS)[:-20], "broken parquet"),
        (b"PK\3\4", "Save it as CSV"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
        ("[" * 100_000, "nested too deeply"),
        ('{"question": "a", "answer": ' + "[" * 200 + "]" * 200 + "}", "nested too deeply"),
    ],
    ids=range(22),
)
def test_a_broken_file_is_refused_with_its_name_line_and_cause(tmp_path, content, expected):
    with pytest.raises(RunError, match=expected) as refusal:
        read(tmp_path, content)
    assert str(tmp_path / "data") in str(refusal.value)


def test_a_row_without_a_reference_is_reported(tmp_path, warnings_log):
    assert len(read(tmp_path, "question,answer\na,1\nb,\nc,0\n")) == 2
    assert "1 row(s) have no reference" in warnings_log()
    assert "line 3" in warnings_log()


@pytest.mark.parametrize("start", [b'{"question": "', b"question,answer\n", b'question,answer\n"\n'])
def test_a_row_past_the_limit_is_refused_quickly(tmp_path, start):
    bomb = gzip.compress(start) + gzip.compress(b"x" * 2**24) * 1000  # 16 GiB
    began = time.process_time()
    with pytest.raises(RunError, match="the row has over 134,217,728 characters"):
        read(tmp_path, bomb)
    assert time.process_time() - began < 15
