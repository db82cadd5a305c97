"""A run that the release at commit a2c34bf made from an untidy table reads tables as it did."""

import warnings

from release3_table import RUN

from widegauss.cli import runs


def test_it_verifies():
    cert, _ = runs.verify_run(RUN, data=RUN.with_name("untidy.csv"), progress=False)
    assert cert.class_names == ("NA", "Yes", "no", "yes")


def test_it_predicts_as_it_did_and_still_warns(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        runs.predict_run(RUN, RUN.with_name("untidy-new.csv"), out=tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text() == RUN.with_name("untidy-predicted.csv").read_text()
    said = " ".join(str(warning.message) for warning in caught)
    assert all(doubt in said for doubt in ("a quote in row", "has 6 cells", "13 of the 40 cells"))
