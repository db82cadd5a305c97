import gzip
import math

import numpy as np
import pandas as pd
import pytest

from widegauss.tables import csv_file as table
from widegauss.tables.cells import as_number, as_spreadsheet_text
from widegauss.tables.coding import Column
from widegauss.tables.columns import learn_columns
from widegauss.tables.csv_file import TableFile
from widegauss.tables.doubts import Doubts
from widegauss.tables.schema import Schema, learn_classes

CLEAN = """\
age,income,member,city,label
31,1234.5,true,Köln,yes
45,0.125,false,"Paris, FR",no
,-22000.75,true,Köln,1
28,3.5,false,,no
52,7,true,"Paris, FR",yes
"""
SEMICOLONS = CLEAN.replace(",", ";").replace('"Paris; FR"', "Paris, FR")
NAN = math.nan
CODES = [
    [31, 1234.5, 1, 0],
    [45, 0.125, 0, 1],
    [NAN, -22000.75, 1, 0],
    [28, 3.5, 0, NAN],
    [52, 7, 1, 1],
]


def read(tmp_path, content, name="t.csv", decimal=None):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    file = TableFile.open(tmp_path / name, ["label"])
    frame = file.read()
    labels = frame.pop(frame.columns[-1])
    schema = Schema(learn_columns(frame), "label", learn_classes(labels), decimal)
    codes = schema.code(frame, schema.decimal_in(frame, file.separator))
    return schema, codes, schema.code_labels(labels)


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR under a title": ("Sales\n\n" + CLEAN).replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.50"'),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "spaces": SEMICOLONS.replace(";", " ; "),
    "blank lines": "\n" + CLEAN.replace("no\n", "no\n\n  \n,,,,\n"),
    "title": "Sales by label,,,,\n,,,,\n" + CLEAN,
    "title that names the target": "Target,label\n" + CLEAN,
    "title with a quote": '"Sales of 5" disks\n' + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "saved index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "line break in the header": CLEAN.replace("age", '"age\n"'),
    "header case": CLEAN.replace("label", "LABEL "),
    "other spellings": CLEAN.replace(",1\n", ",1.0\n").replace("3.5,false", "35e-1,FALSE"),
    "decomposed accent": CLEAN.replace("Köln", "Ko\u0308ln", 1),
    "a unit": SEMICOLONS.replace(".", ",")
    .replace(";true", " kg;true")
    .replace(";false", "KG;false"),
    "respelled": CLEAN.replace("Köln,1", "KÖLN,1").replace(",,no", ",,No."),
    "NA for a number": CLEAN.replace("\n,-", "\nNA,−"),
}


@pytest.fixture
def two_rows_make_a_category(monkeypatch):
    """These files have five rows."""
    monkeypatch.setattr("widegauss.tables.columns.MANY", 2)


@pytest.mark.usefixtures("two_rows_make_a_category")
@pytest.mark.parametrize("variant", SAME)
def test_files_as_people_save_them(tmp_path, variant):
    schema, codes, labels = read(tmp_path, SAME[variant])
    assert schema.columns == [
        Column("age"),
        Column("income", unit="#kg" if variant == "a unit" else None),
        Column("member"),
        Column("city", ["Köln", "Paris, FR"]),
    ]
    np.testing.assert_array_equal(codes, CODES)
    assert schema.classes == ["1", "no", "yes"] and labels.tolist() == [2, 1, 0, 1, 2]


@pytest.mark.usefixtures("two_rows_make_a_category")
def test_gzip_and_small_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_CELLS", 10)
    content = gzip.compress(SAME["blank lines"].encode())
    np.testing.assert_array_equal(read(tmp_path, content, "t.csv.gz")[1], CODES)
    with pytest.raises(ValueError, match="cannot be read as a table"):
        read(tmp_path, content[:-20], "t.csv.gz")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,label\n", "no rows"),
        (CLEAN.replace("label", "lable"), "no column 'label'. Did you mean 'lable'"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        (CLEAN.replace("3.5", "about 3"), "'income' holds numbers, but row 5 has 'about 3'"),
        ("Title\n\n" + CLEAN.replace("3.5", "#DIV/0!"), "row 7 has '#DIV/0!'"),
        (CLEAN.replace("3.5", "inf"), "row 5 has 'inf', which is not a finite number"),
        (CLEAN.replace("3.5", '"3,5"'), "row 5 has '3,5'"),
        (CLEAN.replace("3.5", "3,5"), "row 5 of .* has more cells than the header's 5"),
        (CLEAN.replace("1234.5", "1,234,5,"), "row 2 of .* has more cells"),
        (CLEAN + "Total,9,,,\n", "row 7 .* holds totals"),
        (CLEAN.replace("label\n", "label\nyears,EUR,,,\n"), "row 2 has no 'label'"),
        (CLEAN.replace("member", "age"), "2 columns named 'age'"),
        ("a;label\n1,234;x\n2;y\n", "'1,234' may stand before decimals or between thousands"),
        ("a;label\n1.234;x\n2;y\n", "--decimal"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(("decimal", "value"), [("point", 1234), ("comma", 1.234)])
def test_a_declared_mark_settles_an_ambiguous_file(tmp_path, decimal, value):
    assert read(tmp_path, "a;label\n1,234;x\n2;y\n", decimal=decimal)[1][0, 0] == value


@pytest.mark.parametrize(
    ("cell", "decimal", "number"),
    [
        ("(1,200.50)", "point", -1200.5),
        ("12.5-", "point", -12.5),
        ("-$3", "point", -3),
        ("1\u00a0234,5 €", "comma", 1234.5),
        ("12%", "point", 0.12),
        ("１２", "comma", 12),
        ("0,123", "point", None),
        ("1_000", "point", None),
        ("1e999", "comma", None),
        ("1 - 10%", "point", None),
        ("-", "point", None),
    ],
)
def test_numbers(cell, decimal, number):
    assert as_number(cell, decimal) == number


@pytest.mark.parametrize(
    "cells",
    [["2", "3", "4", "5more"] * 20, [f"{n} {'kg' if n % 2 else 'lb'}" for n in range(40)] * 10],
)
def test_numbers_become_categories_only_if_declared(cells):
    frame = pd.DataFrame({"a": cells})
    with pytest.raises(ValueError, match=r"'a' seems to hold quantities, but row \d has .*--text"):
        learn_columns(frame)
    assert learn_columns(frame, text=["a"])[0].categories == cells[: len(set(cells))]


def test_other_rows_meet_a_schema_and_never_change_it():
    prior = pd.DataFrame({"id": ["p", "q", "r"], "city": ["NA", "NA", "x"], "flat": ["0"] * 3})
    schema = Schema(learn_columns(pd.concat([prior] * 5)), "y", ["a", "b"])
    new = pd.DataFrame({"FLAT": ["3+", "1"], "extra": ["", ""], "city": ["Oslo", "NA"]})
    np.testing.assert_array_equal(schema.code(new), [[NAN, -1, NAN], [NAN, 0, 1]])
    assert schema.code_labels(pd.Series(["b", "c"])).tolist() == [1, -1]
    with pytest.raises(ValueError, match="no column 'city'"):
        schema.code(new.drop(columns="city"))


@pytest.mark.parametrize("dtype", [bool, object, "boolean", str, int, "Float64"])
def test_a_dtype_that_other_rows_forced_has_no_effect(dtype):
    frame = pd.DataFrame({"a": [True, False, True]}).astype(dtype)
    schema = Schema(learn_columns(frame), "y", ["a", "b"])
    assert schema.columns == [Column("a")] and schema.code(frame).tolist() == [[1], [0], [1]]


def test_targets():
    values = np.random.default_rng(0).normal(size=400)
    for continuous in (values, (1000 * values).astype(int), values[:12]):
        with pytest.raises(ValueError, match=r"'price' is continuous.*for classification"):
            learn_classes(pd.Series(continuous, name="price"))
    assert learn_classes(pd.Series(["10", "9", "0.5"] * 3)) == ["0.5", "9", "10"]
    assert len(learn_classes(pd.Series(np.arange(1000) % 100))) == 100


def test_names_stay_text_in_a_spreadsheet():
    names = ["=1+1", "@x", "-2+3", "+cmd", "-1", "+", "plain"]
    assert [*map(as_spreadsheet_text, names)] == ["'=1+1", "'@x", "'-2+3", "'+cmd", *names[4:]]


def rows(count, **changed):
    """Its row n, below the header, is on line n + 1."""
    lines = [changed.get(f"row{n}", f"{n},red,{'ab'[n % 2]}") for n in range(1, count + 1)]
    return "\n".join(["size,colour,label", *lines]) + "\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (rows(99, row9='9,"red,b', row70='70,12",a'), "quote in row 10 .* 61 in all"),
        (rows(99, row60='60,"red,a'), "quote in row 61 "),
        (rows(99, row9='9,"red,b', row70='"70",red,a'), "quote in row 10 "),
        (
            rows(99, row9='9,"red,b', row70='70,12",a')
            .replace("b\n", "b,\n")
            .replace("a\n", "a,\n"),
            "quote in row 10",
        ),
        (rows(9, row1="1,red,b,,a"), "row 2 of .* more cells"),
        (rows(9, row2='2,"dark\nred",a', row5="5,red,b,,,a"), r"row 6 \(line 7\) of .* more cells"),
    ],
    ids=[
        "a pair of quotes",
        "one quote",
        "before a quoted cell",
        "trailing commas",
        "first row",
        "two lines",
    ],
)
def test_rows_that_would_be_lost_or_cut_are_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (rows(9, row3='3,"red,b', row4='4,12",a'), "quote in row 4 .* 1 in all"),
        (rows(99, row9='9,"red,b', row70='70,12",a'), "quote in row 10 .* 61 in all"),
        (rows(9, row3="3,red"), "row 4 of .* has 2 cells, but the header has 3"),
        (rows(9, row3="3,5,red,"), "row 4 of .* has 4 cells, .* may have moved"),
    ],
    ids=["quotes", "a long cell", "short", "long"],
)
@pytest.mark.filterwarnings("error")
def test_rows_that_may_be_misread_are_refused_until_allowed(tmp_path, content, cause):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(ValueError, match=cause) as refusal:
        TableFile.open(tmp_path / "t.csv", ["label"]).read()
    way_on = Doubts([str(refusal.value).partition("--allow ")[2]])
    frame = TableFile.open(tmp_path / "t.csv", ["label"], way_on).read()
    by_pandas = pd.read_csv(tmp_path / "t.csv", dtype=str, usecols=range(3)).fillna("")
    assert frame.to_numpy().tolist() == by_pandas.to_numpy().tolist()


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        ("a,b\n,\n1,2\n\n,\n3,4\n , \n\n", ["", "1", "", "3", ""]),
        ('a\n1\n""\n3\n""\n', ["1", "", "3", ""]),
        ("a\n1\n\n3\n\n", ["1", "", "3"]),
    ],
    ids=["two columns", "one column, by pandas", "one column, by a spreadsheet"],
)
def test_rows_of_empty_cells_can_keep_their_places(tmp_path, content, kept, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_CELLS", 2)
    (tmp_path / "t.csv").write_text(content)
    file = TableFile.open(tmp_path / "t.csv", ["a"])
    assert pd.concat(file.chunks(keep_empty=True))["a"].tolist() == kept
    assert file.read()["a"].tolist() == ["1", "3"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cell", ["x" * 200_000, "a note,\nof\nthree lines"], ids=["long", "lines"])
def test_a_large_cell_is_read_whole(tmp_path, cell):
    (tmp_path / "t.csv").write_text(rows(9, row2=f'2,"{cell}",a'))
    frame = TableFile.open(tmp_path / "t.csv", ["label"]).read()
    assert frame["colour"].tolist() == ["red", cell, *["red"] * 7]
