"""Dates, units, identifiers, respelled texts, odd labels and decimal marks."""

import numpy as np
import pandas as pd
import pytest
import torch

from widegauss.tables.coding import Column
from widegauss.tables.columns import learn_columns
from widegauss.tables.schema import Schema, learn_classes
from widegauss.tables.unknown import UnknownTexts

pytestmark = pytest.mark.filterwarnings("error")
DAYS = 17_000 + 37 * np.arange(40)
DATES = pd.Series(pd.to_datetime(DAYS, unit="D"))


def schema_of(cells, **options):
    columns = learn_columns(pd.DataFrame({"a": cells}), **options)
    return Schema.from_spec(Schema(columns, "y", []).spec())


def coded(schema, cells):
    return schema.code(pd.DataFrame({"a": cells}))[:, 0]


FORMS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d.%m.%y", "%m/%d/%y"]
FORMS += ["%b %d, %Y", "%d %B %Y", "%d-%b-%y", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M"]


@pytest.mark.parametrize("form", FORMS)
def test_dates_are_days_and_each_is_read_as_in_training(form):
    texts = DATES.dt.strftime(form).tolist()
    schema = schema_of([*texts, "", "NA"])
    np.testing.assert_array_equal(coded(schema, [*texts, "", "NA"]), [*DAYS, np.nan, np.nan])
    assert [coded(schema, [text])[0] for text in texts[:8]] == DAYS[:8].tolist()
    assert coded(schema, ["1970-01-03 12:00"]).tolist() == [2.5]
    for stray in ("now", "2020", "31/31/2020"):
        with pytest.raises(ValueError, match=f"holds dates, but row 1 has '{stray}'"):
            coded(schema, [texts[0], stray])


@pytest.mark.parametrize(
    "cells", [DATES, DATES.dt.date, DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")]
)
def test_a_frames_own_dates(cells):
    np.testing.assert_array_equal(coded(schema_of(cells), cells), DAYS)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%y", "%m.%d.%Y", "%d-%m-%Y %H:%M", "%d.%m.%y"])
def test_day_and_month_are_declared_where_no_date_shows_them(form):
    firsts = pd.Series(pd.date_range("2020-01-01", periods=20, freq="MS"))
    texts = firsts.dt.strftime(form)
    with pytest.raises(ValueError, match=f"row 1 has '{texts[1]}'.* --dates day-first"):
        schema_of(texts)
    schema = schema_of(texts, date_order="day-first" if form[1] == "d" else "month-first")
    np.testing.assert_array_equal(coded(schema, texts), (firsts - pd.Timestamp(0)).dt.days)


@pytest.mark.parametrize("form", ["P{:03}", "INV-{}", "loan 0-{}", "v1.{}.0", "name {} x y z"])
def test_identifiers_are_neither_dates_nor_quantities(form):
    cells = [form.format(number) for number in range(40)]
    assert schema_of(10 * cells).columns == [Column("a", cells)]


@pytest.mark.parametrize(
    "form",
    ["{} kg", "{}kg", "{} °C", "{} m²", "USD {}", "USD{}", "R$ {}", "kr. {}", '="{}"', "'{}"],
)
@pytest.mark.parametrize("values", [[-1.5, 36, 60], np.arange(40) / 4], ids=["few", "many"])
def test_numbers_with_one_unit_are_numbers(form, values):
    texts = [form.format(value) for value in values]
    schema = schema_of([*texts, "", "n/a"])
    new = [*texts, form.format(96.7), "96.7", "", None]
    np.testing.assert_array_equal(coded(schema, new), [*values, 96.7, 96.7, np.nan, np.nan])
    with pytest.raises(ValueError, match="row 1 has '3 lb', which is not a finite number such as"):
        coded(schema, [texts[0], "3 lb"])


@pytest.mark.parametrize(("unit", "other"), [("k", "7000"), ("k", 7000), (" mW", "7 MW")])
def test_another_scale_is_not_taken_for_the_unit(unit, other):
    with pytest.raises(ValueError, match=f"row 0 has '{other}'"):
        coded(schema_of([f"{number}{unit}" for number in range(9)]), [other])


@pytest.mark.parametrize("form", ["SEK {}", "<{}", "{}:30", "{}/1/20 10:00", "{} Jan 20 at 9"])
def test_other_quantities_are_refused(form):
    with pytest.raises(ValueError, match=f"row 0 has '{form.format(1)}'.*--text.*--drop"):
        schema_of([form.format(number) for number in range(1, 25)])


@pytest.mark.parametrize(
    "form", ["user{}@a.org", "{}@a.org", "Person {}", "{} High Street", "555-01{}", "{}f3a-9c"]
)
@pytest.mark.parametrize("text", [(), ["a"]], ids=["learned", "declared"])
def test_a_column_of_mostly_unique_text_is_unused(form, text):
    cells = [form.format(number) for number in np.random.default_rng(0).integers(99, 500, 150)]
    assert len(set(cells)) < 140 and schema_of(cells, text=text).columns[0].categories == []
    assert schema_of([*cells, *["none given"] * 300]).columns[0].categories == ["none given"]


@pytest.mark.parametrize("text", [(), ["a"]], ids=["learned", "declared"])
def test_a_category_needs_ten_rows_and_a_column_of_mostly_rarer_ones_is_unused(text):
    towns = ["Ayr"] * 30 + ["Bath"] * 10 + ["Cork"] * 9
    assert schema_of(towns, text=text).columns[0].categories == ["Ayr", "Bath"]
    customers = [f"{name}@a.org" for name in "bcdefghijklmnop" for _ in range(4)]
    assert schema_of([*customers, *["a@a.org"] * 12], text=text).columns[0].categories == []
    beside_blanks = schema_of([*customers, *["a@a.org"] * 12, *["not given"] * 300], text=text)
    assert beside_blanks.columns[0].categories == ["not given"]


def test_with_groups_a_category_needs_ten_of_those_in_any_spelling():
    cells = ["flu"] * 6 + ["Flu"] * 4 + ["cold"] * 30 + ["rare"] * 20
    groups = torch.cat([torch.arange(40), torch.arange(20) % 9])
    assert schema_of(cells).columns[0].categories == ["cold", "rare", "flu"]
    assert schema_of(cells, groups=groups).columns[0].categories == ["cold", "flu"]


@pytest.mark.parametrize(("new", "code"), [("Red", 0), ("red.", 0), (1234, 1), ("NEW_YORK", 2)])
def test_a_respelled_category_is_matched(new, code):
    assert coded(schema_of(10 * ["red", "01234", "New York"]), [new, "blue"]).tolist() == [code, -1]


def test_two_spellings_in_training_are_one_category():
    schema = schema_of(5 * ["Red", "blue", "red", "red", "Blue", "Red", "red"])
    assert schema.columns == [Column("a", ["red", "blue"])]
    assert coded(schema, ["Red", "red", "Blue"]).tolist() == [0, 0, 1]
    assert schema_of(10 * ["A+", "A-", "A", ".", "?"]).columns[0].categories[:3] == [
        "A+",
        "A-",
        "A",
    ]


def test_short_codes_that_differ_in_case_are_refused_until_declared():
    with pytest.raises(ValueError, match=r"'aa' and 'Aa' may be one name or two.*--text"):
        schema_of(2 * ["aa", "Aa"])
    assert coded(schema_of(10 * ["aa", "Aa"], text=["a"]), ["Aa", "aa"]).tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"'a' and 'A' may be one name or two.*--classes"):
        learn_classes(pd.Series([*"aAb"] * 2))
    with pytest.warns(UserWarning, match="row 1 .* counts as an error"):
        assert Schema([], "y", ["a", "b"]).code_labels(pd.Series(["a", "A"])).tolist() == [0, -1]


def check_unknown(schema, cells, allowed=()):
    frame, unknown = pd.DataFrame({"a": cells}), UnknownTexts(schema)
    for piece in (frame[:500], frame[500:]):
        unknown.add(piece, schema.code(piece))
    unknown.check(allowed)
    return unknown.counts[0]


def test_many_unknown_categories_are_refused_until_allowed():
    schema, renamed = schema_of(150 * ["p", "q"]), ["p"] * 600 + ["r"] * 200
    with pytest.raises(ValueError, match=r"200 of the 800 .*row 600 has 'r'.*--allow new-cat"):
        check_unknown(schema, renamed)
    assert check_unknown(schema, renamed, ["new-categories"]) == 200
    assert check_unknown(schema, renamed[:603]) == 3


@pytest.mark.parametrize(("rows", "names"), [(60, 6), (400, 40), (3000, 150)])
def test_rare_categories_of_the_same_source_pass(rows, names):
    random, chances = np.random.default_rng(0), 1 / np.arange(1, names + 1)
    texts = [f"town-{number}" for number in range(names)]
    for _ in range(5):
        prior, new = (random.choice(texts, n, p=chances / chances.sum()) for n in (rows, 20_000))
        assert check_unknown(schema_of(prior), new) > 0


@pytest.mark.parametrize("label", ["Yes", "YES ", "yes."])
def test_a_respelled_label_is_the_same_class(label):
    labels = pd.Series([label, *["yes", "no"] * 5], name="y")
    assert learn_classes(labels) == ["no", "yes"]
    assert Schema([], "y", ["no", "yes"]).code_labels(labels[:3]).tolist() == [1, 1, 0]


@pytest.mark.parametrize("label", ["NA", "n/a", "?", "None"])
def test_a_missing_label_is_refused_unless_declared(label):
    labels = pd.Series(["yes", "no", label], name="y")
    for read in (learn_classes, Schema([], "y", ["no", "yes"]).code_labels):
        with pytest.raises(ValueError, match=r"row 2 has .* missing label.*--classes"):
            read(labels)
    assert Schema([], "y", ["no", "yes", label]).code_labels(labels).tolist() == [1, 0, 2]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("trained_on", ["7", "7.5", "7,5", "7,5 1.500"])
def test_a_cell_has_one_value_whatever_else_the_file_holds(trained_on, separator):
    schema = Schema([Column("a")], "y", [])
    schema = schema.with_decimal_of(pd.DataFrame({"a": trained_on.split()}), separator)

    def values(cell):
        """Alone, before and after each other cell, and in a chunk of its own."""
        for other in ("1", "12.5", "12,5", "3,500"):
            for chunks in ([[cell]], [[cell, other]], [[other], [cell]]):
                mark = None
                try:
                    for frame in (pd.DataFrame({"a": chunk}) for chunk in chunks):
                        mark = schema.decimal_in(frame, separator, mark)
                    yield schema.code(frame, mark)[0, 0]
                except ValueError as error:
                    assert "--decimal" in str(error) or "not a finite number" in str(error)

    assert set(values("2,25")) == {2.25} == set(values("2.25"))
    if trained_on != "7":
        assert set(values("2.500")) == {2500 if "," in trained_on else 2.5}
        assert set(values("2,500")) == {2.5 if "," in trained_on else 2500}
    elif separator != ";":
        assert set(values("2.500")) == {2.5}
