"""Tables read like JSON Lines, however they were saved."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ringattn import InvalidInputError
from ringattn._files import corpus
from ringattn._files.corpus import read_corpus, read_ids
from ringattn._files.text import read_text

ROWS = [("007", 'Un café, "noir"; merci'), ("b", "two\nlines"), ("c", ""), ("d", "=1+1\tNA")]
RECORDS = [{"id": key, "text": text} for key, text in ROWS]


def table(header=("id", "text"), rows=ROWS, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([header, *rows])
    return file.getvalue()


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


SAVED = {
    "a.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "a.parquet": parquet(RECORDS),
    "bytes.parquet": parquet([{"ID": key, "text": text.encode()} for key, text in ROWS]),
    "a.csv": table(),
    "a.TSV": table(delimiter="\t"),
    "a.csv.gz": gzip.compress(table().encode()),
    "excel.csv": ("sep=;\r\n" + table(delimiter=";") + ";\r\n;\r\n").encode("cp1252"),
    "unicode.csv": table(delimiter="\t").encode("utf-16"),
    "titled.csv": "A report,\n,\n" + table([" ID", "Text "], quoting=csv.QUOTE_ALL),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": table(rows=ROWS[:2]) + "\n" + table(rows=ROWS[2:]),
    "wrapped.csv": "Title\n"
    + table(["id", "text", "Price\n(EUR, net, x)"], [(*r, 3) for r in ROWS]),
    "exported.csv": "Exported,2024-01-01\n\n" + table(),
    "dated.csv": "Reviews, March 2024\n" + table(),
    "dated.tsv": "Reviews,March\n#version\t2\n" + table(delimiter="\t"),
    "spaced.csv": '"id","text" \n' + table().partition("\n")[2],
    "commented.csv": "# made by hand, today\n" + table(),
    "quoted_title.csv": '"Best" texts\n' + table(),
    "wider.csv": table(["", "text", "id", ""], [(0, text, key, "") for key, text in ROWS]),
}


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, data, field="text", spans=None, **options):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(read_corpus(tmp_path / name, field, spans, None, **options))

    return save_and_read


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_records(read, name):
    assert [(item.id, item.content) for item in read(name, SAVED[name], id_field="id")] == ROWS


def test_a_single_column_keeps_its_commas_and_its_empty_texts(read):
    assert [item.content for item in read("a.csv", 'text\na, b\n""\n\n"c"')] == ["a, b", "", "c"]


def test_only_a_space_outside_the_headers_quotes_is_padding(read):
    (item,) = read("a.csv", '"note, short",text\nx, Paris')
    assert item.content == " Paris"


def test_spans_over_a_cells_line_breaks_get_one_warning(read, monkeypatch):
    warnings = []
    monkeypatch.setattr(corpus._log, "warning", lambda text, place: warnings.append(place))
    rows = [("ab", "[[0, 1]]"), *[("a\r\nb", "[[0, 1]]")] * 2]
    items = read("a.csv", table(["text", "parts"], rows), spans="parts")
    assert [item.content for item in items] == ["ab", "a\nb", "a\nb"]
    assert warnings == [items[1].label]


def test_a_named_encoding_holds_for_parquet_bytes(tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(parquet([{"text": "café".encode("cp1252")}]))
    assert [item.content for item in read_corpus(path, "text", None, "cp1252")] == ["café"]


def test_a_quoted_cell_may_begin_with_a_tab(read):
    assert read("a.tsv", 'id\ttext\n1\t"\ta\nb"')[0].content == "\ta\nb"


def test_quotes_may_be_ordinary_characters(read):
    items = read("a", 'id\ttext\n1\t"a\n2\tb"\n', kind="raw-tsv")
    assert [item.content for item in items] == ['"a', 'b"']


def test_fields_are_joined_and_cells_hold_spans(read):
    records = [{"title": "A", "text": "b"}, {"title": None, "text": "c"}]
    items = read("a.parquet", parquet(records), ["title", "text"])
    assert [item.content for item in items] == ["A b", "c"]
    items = read("a.csv", 'text,parts\nab,"[[0, 1]]"\ncd,', spans="parts")
    assert [item.spans for item in items] == [[[0, 1]], None]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "id,body\n1,a", "no 'text' columns among ['id', 'body']"),
        ("a.csv", "id,text,text\n1,a,b", "several 'text' columns"),
        ("a.csv", "id,type,body\nid,text,a\n2,image,b", "among ['id', 'type', 'body']"),
        ("a.csv", 'id,text,"notes\n1,a,b', "line 1: a quote is out of place"),
        ("a.csv", 'id,text,"a\nb"\n1,c', "line 3: the header has 3 cells"),
        ("a.tsv", 'text\tid\n"a\t1\nb"\t2\n', "--corpus-format raw-tsv"),
        ("a.csv", "id,text\n", "is empty"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d', "line 4: the header has 2 cells, and this row 3"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c', "line 3: a quote is out of place"),
        ("a.csv", "id,text\n,a", 'line 2: "" is not an id'),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', "--corpus-format raw-tsv"),
        ("a.tsv", 'id\ttext\n1\t"a" b\n', "--corpus-format raw-tsv"),
        ("a.jsonl", '{"id": 1.5, "text": "a"}', "line 1: 1.5 is not an id"),
        ("a.parquet", parquet(RECORDS)[:-9], "as Parquet"),
        ("a.bin", parquet(RECORDS), "--corpus-format parquet"),
        ("a.parquet", parquet([{"id": 1, "text": None}]), "row 1: 'text' is null"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_table_is_named(read, name, data, cause):
    with pytest.raises(InvalidInputError, match=re.escape(cause)):
        read(name, data, id_field="id")


@pytest.mark.parametrize("text", ['["a", 1]\n[2]', '["a", 1]', "[[1]]\n[2]", '"a"\n[2]'])
def test_a_bad_first_line_of_ids_is_the_one_blamed(tmp_path, text):
    (tmp_path / "ids").write_text(text)
    with pytest.raises(InvalidInputError, match=r"line 1: .* is not a"):
        list(read_ids(tmp_path / "ids"))


@pytest.mark.parametrize(
    "text", ["Il va à Paris", "La città è bella", "a ñ b", "Çà et là", "Umlaute: äöü ÄÖÜ ß"]
)
def test_a_few_accented_letters_are_not_cyrillic(tmp_path, text):
    (tmp_path / "a").write_text(text, "cp1252")
    assert read_text(tmp_path / "a") == text


def test_a_date_that_python_cannot_hold_is_refused(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = pa.table({"id": pa.array([2**62], pa.timestamp("us")), "text": ["a"]})
    pq.write_table(rows, tmp_path / "a.parquet")
    with pytest.raises(InvalidInputError, match=r"cannot read .* as Parquet"):
        list(read_corpus(tmp_path / "a.parquet", "text", None, None, id_field="id"))
