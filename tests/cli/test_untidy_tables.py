"""Tables that could be misread give the clean table's result, or a refusal with a way on."""

import numpy as np
import pandas as pd
import pytest
from commandline import widegauss
from loans import loans

import widegauss as wg
from widegauss.sklearn import CertifiedClassifier

RECIPE = """prior_bits = 0
data = { name = "table", target = "state" }
model = { width = 16, prior_std = 0.1 }
learned_prior = { epochs = 1 }
certify = { single = true }
"""


def clean(rows=200, seed=0):
    random, frame = np.random.default_rng(seed), loans(rows, seed).drop(columns="id")
    frame["day"] = random.choice(pd.date_range("2020-01-01", periods=24, freq="MS"), rows)
    frame["mail"] = [f"name{n}@example.org" for n in random.integers(500, size=rows)]
    return frame[["state", "mail", "size", "region", "day", "member", "age"]]


def untidy_text(frame):
    third = np.arange(len(frame)) % 3 == 2
    for name in ("state", "region"):
        frame = frame.assign(**{name: frame[name].mask(third, frame[name].str.upper())})
    text = frame.assign(size=frame["size"].map("{} kg".format)).to_csv(
        index=False, date_format="%d/%m/%Y", lineterminator="\n"
    )
    return text.replace(",\n", "\n")


def train(folder, text, *flags):
    (folder / "r.toml").write_text(RECIPE)
    (folder / "t.csv").write_text(text)
    data = ("--data", folder / "t.csv", "--out", folder / "run")
    return widegauss("train", folder / "r.toml", *data, *flags)[0]


def predict(run, text, folder, *flags):
    (folder / "new.csv").write_text(text)
    status, output = widegauss("predict", run, "--data", folder / "new.csv", *flags)
    return status, output.split()[1:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    assert train(folder, clean().to_csv(index=False)) == 0
    return folder / "run"


def test_an_untidy_table_trains_the_clean_ones_network(run, tmp_path):
    text, flags = untidy_text(clean()), ("--allow", "uneven-rows", "--dates", "day-first")
    assert "--allow uneven-rows" in train(tmp_path, text)
    assert "--dates day-first" in train(tmp_path, text, *flags[:2])
    assert train(tmp_path, text, *flags) == 0
    ours, theirs = (wg.Certificate.load(f / "certificate.json") for f in (tmp_path / "run", run))
    assert (ours.data_hash, ours.errors) == (theirs.data_hash, theirs.errors)
    assert ours.class_names == ("late", "paid")
    assert widegauss("verify", tmp_path / "run", "--data", tmp_path / "t.csv")[0] == 0

    new = clean(60, seed=1)
    status, printed = predict(tmp_path / "run", untidy_text(new), tmp_path)
    assert "--allow uneven-rows" in status and printed == []
    found = predict(tmp_path / "run", untidy_text(new), tmp_path, *flags[:2])
    assert found == predict(run, new.to_csv(index=False), tmp_path)


def test_no_file_of_a_run_holds_an_identifier(run):
    assert clean()["mail"].duplicated().sum() > 20
    assert [file.name for file in run.iterdir() if b"@example" in file.read_bytes()] == []


def test_rows_of_empty_cells_keep_their_places_and_are_no_examples(run, tmp_path):
    new = clean(60, seed=1).astype(object)
    _, expected = predict(run, new.to_csv(index=False), tmp_path)
    new.iloc[[0, 17, 59]] = None
    status, found = predict(run, new.to_csv(index=False), tmp_path)
    assert status == 0 and len(found) == 60 and len(set(expected)) == 2
    assert np.delete(found, [0, 17, 59]).tolist() == np.delete(expected, [0, 17, 59]).tolist()
    certify = ("certify", run, "--data", tmp_path / "new.csv", "--out", tmp_path / "c.json")
    assert widegauss(*certify, "--fresh")[0] == 0
    assert wg.Certificate.load(tmp_path / "c.json").examples == 57


def test_renamed_categories_print_nothing_until_allowed(run, tmp_path):
    text = clean(60, seed=1).replace({"north": "N", "east": "E"}).to_csv(index=False)
    status, printed = predict(run, text, tmp_path)
    assert "--allow new-categories" in status and printed == []
    assert len(predict(run, text, tmp_path, "--allow", "new-categories")[1]) == 60


def test_na_is_a_class_only_if_declared(tmp_path):
    text = clean().replace({"late": "NA"}).to_csv(index=False)
    assert "stands for a missing label" in train(tmp_path, text)
    assert train(tmp_path, text, "--classes", "paid", "--classes", "NA") == 0
    assert wg.Certificate.load(tmp_path / "run" / "certificate.json").class_names == ("paid", "NA")


def test_the_estimator_refuses_the_same_and_has_its_own_ways_on():
    X, model = clean().drop(columns="state"), CertifiedClassifier(width=8, epochs=1, rule="single")
    for odd, cause in [("NA", "missing label"), ("Paid", "spell that class in one way")]:
        y = clean()["state"].replace({"late": odd})
        with pytest.raises(ValueError, match=f"row \\d+ has .*{cause}.*category dtype"):
            model.fit(X, y)
    assert model.fit(X, y.astype("category")).classes_.tolist() == ["Paid", "paid"]
    with pytest.raises(ValueError, match=r"row 0 has 'west'.*allow_new_categories=True"):
        model.predict(X.assign(region="west"))
    assert len(model.set_params(allow_new_categories=True).predict(X.assign(region="west"))) == 200
