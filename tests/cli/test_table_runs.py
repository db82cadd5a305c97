import json
import shutil
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from commandline import widegauss
from dependent_tables import visits
from loans import loans
from scipy.stats import beta

import widegauss as wg
from widegauss.cli.recipes import built_in_recipes
from widegauss.data.split import random_split
from widegauss.tables import csv_file as table

pytestmark = pytest.mark.filterwarnings("ignore::widegauss.RedrawWarning")
QUICK = built_in_recipes()["table"].read_text().replace("epochs = 30", "epochs = 2")
PRIOR_ROWS, COUNTED_ROWS = (rows.numpy() for rows in random_split(600, 0.5, 0))


def train(folder, frame, *options, recipe=QUICK, target="state", **csv):
    folder.mkdir(exist_ok=True)
    (folder / "quick.toml").write_text(recipe)
    frame.to_csv(folder / "t.csv", index=False, **csv)
    data = ("--data", folder / "t.csv", "--target", target)
    return widegauss("train", folder / "quick.toml", *data, "--out", folder / "run", *options)


def predictions(run, frame, path, *flags, **csv):
    frame.to_csv(path, index=False, **csv)
    status, output = widegauss("predict", run, "--data", path, *flags)
    assert status == 0
    return output.splitlines()


def single(folder):
    return wg.load(folder / "run" / "single.safetensors")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loans")
    assert train(folder, loans(), "--by-class")[0] == 0
    return folder / "run"


def test_the_bound_is_the_binomial_one_on_what_predict_gives(run, tmp_path):
    header, *predicted = predictions(run, loans(), tmp_path / "all.csv")
    errors = (loans()["state"] != predicted).iloc[COUNTED_ROWS].sum()
    cert = wg.Certificate.load(run / "certificate.json")
    assert (header, cert.examples, cert.errors, cert.prior_choices) == ("state", 300, errors, 1)
    assert cert.bound == pytest.approx(beta.ppf(1 - 0.035 / 2, errors + 1, 300 - errors))
    assert cert.bound < 0.15 and list(cert.class_names) == ["late", "paid"]
    assert widegauss("verify", run, "--data", run.parent / "t.csv")[0] == 0
    loans(seed=1).to_csv(tmp_path / "other.csv")
    assert "data was changed" in widegauss("verify", run, "--data", tmp_path / "other.csv")[0]


def test_new_rows_are_matched_by_name_in_any_dialect(run, tmp_path):
    new, path = loans(100, seed=1), tmp_path / "new.csv"
    expected = predictions(run, new, path)
    reordered = new[["member", "age", "region", "size"]].rename(columns=str.upper).assign(more=1)
    assert predictions(run, reordered, path, sep=";", decimal=",") == expected
    assert len(predictions(run, new.assign(region="west").head(3), path)) == 4
    new.drop(columns="size").to_csv(path)
    assert "no column 'size'" in widegauss("predict", run, "--data", path)[0]
    assert "choose another" in widegauss("predict", run, "--data", path, "--out", path)[0]


def test_a_failed_prediction_keeps_the_old_file(run, tmp_path):
    (tmp_path / "p.csv").write_text("old")
    loans(5).assign(age="old").to_csv(tmp_path / "new.csv")
    status, _ = widegauss(
        "predict", run, "--data", tmp_path / "new.csv", "--out", tmp_path / "p.csv", "--overwrite"
    )
    assert "row 2 has 'old'" in status and (tmp_path / "p.csv").read_text() == "old"


def test_another_dialect_and_order_train_the_same_network(run, tmp_path):
    assert (
        train(tmp_path, loans().iloc[:, ::-1], sep=";", decimal=",", encoding="utf-8-sig")[0] == 0
    )
    assert all(map(torch.equal, single(tmp_path).weights(), single(run.parent).weights()))


def test_the_counted_rows_have_no_effect_on_the_network(run, tmp_path):
    frame = loans()
    frame.loc[COUNTED_ROWS, ["size", "age", "region", "id"]] = [1e12, np.nan, "west", "same"]
    frame.loc[COUNTED_ROWS[:10], "state"] = "written off"
    assert train(tmp_path, frame)[0] == 0
    changed, net = single(tmp_path), single(run.parent)
    assert changed.scaler.spec() == net.scaler.spec()
    assert all(map(torch.equal, changed.state_dict().values(), net.state_dict().values()))

    predicted = predictions(
        tmp_path / "run", frame, tmp_path / "all.csv", "--allow=new-categories"
    )[1:]
    wrong = (frame["state"] != predicted).iloc[COUNTED_ROWS]
    assert wrong.iloc[:10].all()
    assert (changed.certificate.examples, changed.certificate.errors) == (300, wrong.sum())
    assert "any other class" in (tmp_path / "run" / "report.html").read_text()


def test_certifying_new_rows(run, tmp_path):
    new = loans(400, seed=2)
    new.loc[:4, "state"] = "written off"
    errors = (new["state"] != predictions(run, new, tmp_path / "new.csv")[1:]).sum()
    certify = ("certify", run, "--data", tmp_path / "new.csv", "--out", tmp_path / "c.json")
    assert widegauss(*certify, "--fresh")[0] == 0
    cert = wg.Certificate.load(tmp_path / "c.json")
    assert cert.bound == pytest.approx(beta.ppf(0.965, errors + 1, 400 - errors))

    pd.concat([new, loans().iloc[PRIOR_ROWS]]).to_csv(tmp_path / "new.csv")
    assert "overlap" in widegauss(*certify, "--fresh", "--overwrite")[0]


def test_memory_is_flat_in_the_rows(run, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_CELLS", 6000)
    peaks = []
    for rows in (8000, 32_000):
        loans(rows, seed=3).to_csv(tmp_path / "new.csv", index=False)
        tracemalloc.start()
        status, _ = widegauss(
            "predict", run, "--data", tmp_path / "new.csv", "--out", tmp_path / "p", "--overwrite"
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert status == 0 and len(pd.read_csv(tmp_path / "p")) == rows
    assert peaks[1] < 1.3 * peaks[0]


def test_an_edited_certificate_does_not_ship(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    record = json.loads((copy / "certificate.json").read_text())
    (copy / "certificate.json").write_text(json.dumps({**record, "bound": 0.001}))
    assert "was changed" in widegauss("export", copy, "--out", tmp_path / "m.pt2")[0]
    assert "was changed" in widegauss("verify", copy, "--data", run.parent / "t.csv")[0]
    assert widegauss("export", run, "--out", tmp_path / "m.pt2")[0] == 0
    x = torch.tensor([[9000, 0, 40, 1, 0]], dtype=torch.float32)
    assert torch.equal(torch.export.load(tmp_path / "m.pt2").module()(x), single(run.parent)(x))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text(tmp_path):
    target, late, paid = "=<b>state</b>", "<script>alert(1)</script>", '=HYPERLINK("x") $_$'
    frame = loans().replace({"late": late, "paid": paid, "north": "<i>"})
    frame = frame.rename(columns={"state": target, "age": "<u>{{ 7 * 7 }}"})
    assert train(tmp_path, frame, "--by-class", target=target)[0] == 0
    page, cert = Page(tmp_path / "run" / "report.html"), single(tmp_path).certificate
    assert not page.tags & {"script", "b", "i", "u", "link"}
    assert [source[:15] for source in page.sources] == ["data:image/png;"]
    command = "widegauss verify run --data t.csv"
    for text in (target, late, paid, "{{ 7 * 7 }}", cert.data_hash, command, *cert.assumptions()):
        assert text in page.text
    widegauss(
        "predict", tmp_path / "run", "--data", tmp_path / "t.csv", "--out", tmp_path / "p.csv"
    )
    assert set(pd.read_csv(tmp_path / "p.csv")[f"'{target}"]) == {late, f"'{paid}"}


def test_a_stochastic_run_with_two_layers_and_declared_classes(tmp_path):
    recipe = QUICK.replace("width = 256", "width = [64, 32]").replace("epochs = 10", "epochs = 1")
    recipe = recipe.replace('name = "table"', 'name = "table"\nclasses = ["paid", "lost", "late"]')
    assert train(tmp_path, loans(), "--no-single", recipe=recipe + "passes = 8\n")[0] == 0
    cert = wg.Certificate.load(tmp_path / "run" / "certificate.json")
    assert list(cert.class_names) == ["paid", "lost", "late"] and cert.kl > 0 and cert.bound < 0.25
    assert widegauss("verify", tmp_path / "run", "--data", tmp_path / "t.csv")[0] == 0


def test_mistakes_are_named_before_training(tmp_path):
    assert "'size' is continuous" in train(tmp_path, loans(), target="size")[0]
    assert "Did you mean 'state'" in train(tmp_path, loans(), target="stat")[0]
    data = ("--data", tmp_path / "t.csv", "--out", tmp_path / "run")
    assert "pass --target" in widegauss("train", "table", *data)[0]
    assert "the recipe `table`" in widegauss("train", "digits", *data)[0]
    assert not list(tmp_path.glob("run*"))


def test_a_run_on_groups(tmp_path, capsys):
    frame = visits(np.random.default_rng(0)).sort_values("y").assign(Id=lambda t: range(len(t)))
    refusal = train(tmp_path / "rows", frame, target="y")[0]
    assert "'Id' numbers the rows" in refusal and "column 'patient'" in refusal

    cures, run = ("--group", "PATIENT", "--drop", "id", "--by-class"), tmp_path / "run"
    assert train(tmp_path, frame, *cures, target="y")[0] == 0
    net = single(tmp_path)
    assert [column["name"] for column in net.scaler.schema["columns"]] == list(frame)[:6]
    assert net.certificate.details["groups"] == 100 and net.certificate.bound > 0.3
    assert "warning" not in capsys.readouterr().err
    assert "a random row of a new group" in Page(run / "report.html").text
    assert widegauss("verify", run, "--data", tmp_path / "t.csv")[0] == 0
    frame.assign(patient=frame["Id"]).to_csv(tmp_path / "other.csv")
    assert "groups were changed" in widegauss("verify", run, "--data", tmp_path / "other.csv")[0]

    new = visits(np.random.default_rng(1), 70)
    assert len(predictions(run, new.iloc[:, :6], tmp_path / "new.csv")) == len(new) + 1
    certify = ("certify", run, "--data", tmp_path / "new.csv", "--fresh")
    new.drop(columns="patient").to_csv(tmp_path / "new.csv")
    assert "no column 'PATIENT'" in widegauss(*certify)[0]
    new.to_csv(tmp_path / "new.csv")
    assert "the mean over 70 groups" in widegauss(*certify)[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--group", "regoin"), "Did you mean 'region'"),
        (("--group", "age"), "has no group"),
        (("--group", "id", "--no-single"), "pass --single"),
        (("--drop", "State"), "is the target"),
        ([f"--drop={name}" for name in list(loans())[:-1]], "leave no column"),
    ],
)
def test_mistakes_in_drop_and_group(tmp_path, flags, cause):
    assert cause in train(tmp_path, loans(), *flags)[0]


def test_the_decimal_mark_and_the_dates_are_read_as_in_training(tmp_path):
    random = np.random.default_rng(0)
    size, days = random.uniform(0, 3000, 600).round(2), random.integers(0, 3000, 600)
    frame = pd.DataFrame({"size": size, "day": pd.to_datetime(days, unit="D").strftime("%d/%m/%Y")})
    frame["state"] = np.where((size > 1000) & (days > 500), "late", "paid")
    assert train(tmp_path, frame, sep="\t", decimal=",")[0] == 0
    new = pd.DataFrame({"size": "2.500", "day": ["01/02/1977", "01/02/1970"]})
    assert predictions(tmp_path / "run", new, tmp_path / "new.csv", sep="\t")[1:] == [
        "late",
        "paid",
    ]
    new.to_csv(tmp_path / "new.csv")  # with another separator, and so perhaps with another mark
    assert "--decimal" in widegauss("predict", tmp_path / "run", "--data", tmp_path / "new.csv")[0]
    point = widegauss(
        "predict", tmp_path / "run", "--data", tmp_path / "new.csv", "--decimal=point"
    )
    assert point[1].split()[1:] == ["paid", "paid"]
    assert widegauss("verify", tmp_path / "run", "--data", tmp_path / "t.csv")[0] == 0
