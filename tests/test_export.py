import json
import zipfile

import numpy as np
import pytest
import torch
from loans import loans
from processes import python
from tasks import blobs, small_cnn
from torch import nn

import widegauss as wg
from widegauss import features
from widegauss.sklearn import CertifiedClassifier

pytestmark = pytest.mark.filterwarnings(
    "ignore::widegauss.RedrawWarning", "ignore::widegauss.TrainingWarning"
)
LOADERS = {
    ".onnx": """
import onnxruntime
def load(path):
    session = onnxruntime.InferenceSession(path)
    return lambda x: session.run(None, {"x": x})[0], session.get_modelmeta().custom_metadata_map
""",
    ".pt2": """
import torch
def load(path):
    metadata = dict.fromkeys(["bound", "class_names", "columns", "categories"], "")
    module = torch.export.load(path, extra_files=metadata).module()
    return lambda x: module(torch.from_numpy(x)).numpy(), metadata
""",
}
# It codes the table from the metadata alone, as whoever receives the file must.
RECEIVER = """
import csv, json, sys
import numpy as np
sys.modules["widegauss"] = None
{loader}
def code(text, categories):
    if not text:
        return np.nan
    if categories is None:
        return float({{"true": 1, "false": 0}}.get(text, text))
    return categories.index(text) if text in categories else -1

run, metadata = load("table{suffix}")
columns, categories = json.loads(metadata["columns"]), json.loads(metadata["categories"])
rows = list(csv.DictReader(open("new.csv")))
x = np.array([[code(row[name].lower(), categories.get(name)) for name in columns] for row in rows])
names = json.loads(metadata["class_names"])
images = load("images{suffix}")[0]
print(json.dumps(dict(
    bound=float(metadata["bound"]),
    labels=[names[label] for label in run(x).argmax(1)],
    logits=[images(np.load("images.npy")[:rows]).tolist() for rows in (1, 700)],
)))
"""


def pictures(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (rows, 12, 12), generator=generator, dtype=torch.uint8)


@pytest.fixture(scope="module")
def table_model():
    X = loans()
    y = X.pop("state")
    return CertifiedClassifier(rule="single", epochs=2, width=32, activation="gelu").fit(X, y)


@pytest.fixture(scope="module")
def image_net():
    """With every step of a feature map, and a scaler."""
    steps = features.FeatureMap(
        features.Affine(0, 2),
        features.Deskew(3, 0.5),
        features.OrientedGradients(4, 4),
        features.Power(0.5),
        features.Sharpen(),
        features.SharpenChannels(),
        features.LowFrequencies(3),
        features.Normalize(center=True),
    )
    net, x = wg.WideNet(32, 16, 3, activation="sin", features=steps), pictures(200, 0)
    y = torch.arange(200) % 3
    wg.learn_prior(net, x, y, standardize=True, epochs=1, progress=False)
    return wg.certify_single(net, x, y).net


@pytest.mark.parametrize("suffix", LOADERS)
def test_files_run_without_widegauss(table_model, image_net, tmp_path, suffix):
    wg.export(table_model.net_, tmp_path / f"table{suffix}")
    wg.export(image_net, tmp_path / f"images{suffix}")
    new, images = loans(200, seed=1), pictures(700, 1).float()
    new.loc[:9, "region"], new.loc[10:19, "size"] = "west", np.nan
    new.to_csv(tmp_path / "new.csv")
    np.save(tmp_path / "images.npy", images)
    program = RECEIVER.format(loader=LOADERS[suffix], suffix=suffix)
    received = json.loads(python("-c", program, cwd=tmp_path).splitlines()[-1])
    assert received["bound"] == table_model.certificate_.bound
    assert received["labels"] == table_model.predict(new).tolist()
    for logits in map(torch.tensor, received["logits"]):
        torch.testing.assert_close(logits, image_net(images[: len(logits)]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_a_program_is_tied_to_no_device(table_model, image_net, tmp_path, device):
    rows = torch.from_numpy(table_model.encode(loans(9).drop(columns="state")))
    for net, x in ((table_model.net_, rows), (image_net, pictures(9, 1).float())):
        with torch.device(device):
            wg.export(net, tmp_path / "net.pt2")
        found = torch.export.load(tmp_path / "net.pt2").module().to(device)(x.to(device))
        expected = net(x).to(device)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_only_the_certified_network_ships(tmp_path):
    net = wg.WideNet(blobs()[0].shape[1], 8, 3)
    single = wg.certify_single(net, *blobs(), candidates=2).net
    with pytest.raises(TypeError, match="certify_single"):
        wg.export(net, tmp_path / "m.pt2")
    with pytest.raises(ValueError, match=r"must end in \.onnx or \.pt2"):
        wg.export(single, tmp_path / "m.pt")
    single.weights()[0].add_(1)
    with pytest.raises(ValueError, match="not those that were certified"):
        wg.export(single, tmp_path / "m.pt2")
    assert not list(tmp_path.iterdir())


class OtherWhenExported(nn.Module):
    def forward(self, x):
        return -x if torch.compiler.is_exporting() else x


def test_a_file_that_predicts_otherwise_is_not_written(tmp_path):
    x, y = blobs()
    head = wg.nn.GaussianHead(x.shape[1], 8, 3)
    single = wg.certify_single(wg.nn.DeepNet(OtherWhenExported(), head, seen=None), x, y).net
    with pytest.raises(ValueError, match="differs from the certified one"):
        wg.export(single, tmp_path / "m.pt2")
    assert not list(tmp_path.iterdir())


def test_a_program_names_no_folder_of_its_author(tmp_path):
    single = wg.certify_single(wg.stochastic(small_cnn(), seen=None), *blobs(), candidates=1).net
    wg.export(single, tmp_path / "m.pt2")
    with zipfile.ZipFile(tmp_path / "m.pt2") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    for folder in (wg.__path__[0], torch.__path__[0], tmp_path):
        assert str(folder).encode() not in contents
