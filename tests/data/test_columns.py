"""Dates, respelled texts, odd labels and decimal marks."""

import numpy as np
import pandas as pd
import pytest

from widegauss.apps.tables.columns import Column, learn_columns
from widegauss.apps.tables.schema import Schema, learn_classes

pytestmark = pytest.mark.filterwarnings("error")
DAYS = 17_000 + 37 * np.arange(40)
DATES = pd.Series(pd.to_datetime(DAYS, unit="D"))


def schema_of(cells):
    return Schema.from_spec(Schema(learn_columns(pd.DataFrame({"a": cells})), "y", []).spec())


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


def test_dates_that_may_be_read_in_two_ways_are_warned_of():
    with pytest.warns(UserWarning, match="read as %m/%d/%Y, but may be %d/%m/%Y"):
        schema_of([f"01/{month:02}/2020" for month in range(1, 13)])


@pytest.mark.parametrize("form", ["P{:03}", "INV-{}", "loan 0-{}", "v1.{}.0", "name {} x y z"])
def test_identifiers_are_neither_dates_nor_quantities(form):
    cells = [form.format(number) for number in range(40)]
    assert schema_of(2 * cells).columns == [Column("a", cells)]


@pytest.mark.parametrize("form", ["USD {}", "USD{}", "R$ {},50", "kr. {}", '="{}"', "'{}"])
def test_quantities_with_a_prefix_are_warned_of(form):
    with pytest.warns(UserWarning, match="'a' is read as categories"):
        schema_of([form.format(number) for number in range(40)])


@pytest.mark.parametrize(("new", "code"), [("Red", 0), ("red.", 0), (1234, 1), ("NEW_YORK", 2)])
def test_a_respelled_category_is_matched_with_a_warning(new, code):
    schema = schema_of(2 * ["red", "01234", "New York"])
    with pytest.warns(UserWarning, match=f"'{new}' is read as"):
        assert coded(schema, [new, "blue"]).tolist() == [code, -1]


def test_two_spellings_in_training_are_warned_of():
    with pytest.warns(UserWarning, match="'red' and 'Red' are two categories"):
        schema_of(2 * ["red", "Red"])
    assert schema_of(2 * ["A+", "A-", "A", ".", "?"]).columns[0].categories[:3] == ["A+", "A-", "A"]


def test_unknown_categories_are_warned_of_beyond_the_priors_share():
    closed, open_ended = schema_of(50 * ["p", "q"]), schema_of(["p"] * 80 + [*"abcdefghij"])
    open_ended.warn_of_new_categories(np.array([120]), 1000)
    for schema, count in ((closed, 1), (open_ended, 200)):
        with pytest.warns(UserWarning, match=f"{count} of the 1,000 cells in the column 'a'"):
            schema.warn_of_new_categories(np.array([count]), 1000)


@pytest.mark.parametrize(
    ("label", "cause"),
    [("N/A", "missing label"), ("?", "missing label"), ("Yes", "two classes"), ("no.", "two")],
)
def test_a_missing_or_respelled_label_is_warned_of(label, cause):
    with pytest.warns(UserWarning, match=cause):
        learn_classes(pd.Series(["yes", "no"] * 5 + [label], name="y"))
    with pytest.warns(UserWarning, match="row 1 .* counts as an error"):
        Schema([], "y", ["no", "yes"]).code_labels(pd.Series(["yes", label]))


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
