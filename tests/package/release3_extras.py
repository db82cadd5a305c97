"""The user's side of more fixtures: the code that made them. Never change it.

The release at commit a2c34bf ran `make`. Each of the three releases ran `pickle_networks`.
"""

import inspect
import json
import operator
import re

import torch
from release2_programs import EveryOp, certificates, op_inputs, sums_and_gradients
from released_programs import FIXTURES, Untraceable, arguments, sample

import widegauss as wg
from widegauss import features
from widegauss.sklearn import CertifiedClassifier

RELEASE = FIXTURES / "release3"
BLOCK = r"^```(?:python|toml|console)\n.*?^```\n"


class MoreOps(EveryOp):
    def forward(self, x, wide, mean, std, many):
        y, images = (x[:, 0] > 0).long(), wide.reshape(5, 1, 7, 10)
        M, Q = wg.output_moments(x, x.square(), mean[:3], std[:3])
        D = Q.diagonal(0, 1, 2)
        return (
            *super().forward(x, wide, mean, std, many),
            *wg.conv_moments(images, 0.5, mean[None, None], std[None, None]),
            *wg.pool_moments(images, 0.5, 2),
            wg.error_probability(M, D, y),
            wg.log_correct_probability(M, Q, y, seed=1),
            wg.expected_cross_entropy(M, D, y),
            wg.expected_gaussian_nll(M, D, x[:, :3], 0.5),
        )


def images():
    return torch.arange(4 * 64.0).reshape(4, 8, 8).sin().abs()


def pickle_networks(folder):
    """With every feature step, and converted from a module: all the classes that a pickle names."""
    torch.manual_seed(0)
    steps = "Affine Deskew OrientedGradients Power Sharpen SharpenChannels LowFrequencies Normalize"
    made = [getattr(features, name)(*[2] * (name == "LowFrequencies")) for name in steps.split()]
    nets = {
        "features": wg.WideNet(24, 4, 3, features=features.FeatureMap(*made)),
        "converted": wg.stochastic(Untraceable(), seen=None, head="last"),
    }
    if hasattr(wg.nn, "DeepHead"):
        nets["deep"] = wg.WideNet(6, [4, 4], 3)
    torch.save(nets, folder / "networks.pickle")
    (folder / "networks.json").write_text(json.dumps(drawn_outputs(nets)))


def drawn_outputs(nets):
    inputs = {name: images() if name == "features" else sample()[0][:4] for name in nets}
    return {name: net.sample(inputs[name], seed=5).flatten().tolist() for name, net in nets.items()}


def documented_names(api_page):
    """The arguments of each function and class that the page names."""
    spans = set(re.findall(r"`(?:wg\.)?([\w.]+)", api_page))
    owners = {"": "", "net": "nn.Network.", "cert": "Certificate."}
    found = {"widegauss.sklearn:CertifiedClassifier": arguments(CertifiedClassifier)}
    for span in sorted(spans):
        first, _, rest = span.partition(".")
        for name in (owners[first] + rest if first in owners else span, f"diagnostics.{span}"):
            try:
                value = operator.attrgetter(name)(wg)
            except AttributeError:
                continue
            if inspect.isclass(value) or inspect.isfunction(value) or inspect.ismethod(value):
                found[f"widegauss:{name}"] = arguments(value)
            break
    return found


def make(checkout):
    program = torch.export.export(MoreOps(), tuple(t.detach() for t in op_inputs()))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this file's path
    torch.export.save(program, RELEASE / "ops.pt2")
    schemas = map(str, torch._C._jit_get_all_schemas())
    fields = ("bound", "kl", "examples", "errors", "empirical_risk", "class_bounds", "evidence")
    results = {
        "schemas": sorted(schema for schema in schemas if schema.startswith("widegauss::")),
        "ops": sums_and_gradients(program.module()),
        "certificates": {
            name: {field: getattr(cert, field) for field in fields}
            for name, cert in certificates().items()
        },
    }
    (RELEASE / "results.json").write_text(json.dumps(results, indent=1))
    names = documented_names((checkout / "docs" / "api.md").read_text())
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(names[name])}" for name in names)
    (RELEASE / "names.json").write_text(f"{{\n{lines}\n}}\n")
    (RELEASE / "manual").mkdir(exist_ok=True)
    for page in (checkout / "README.md", *(checkout / "docs").glob("*.md")):
        if blocks := re.findall(BLOCK, page.read_text(), re.MULTILINE | re.DOTALL):
            (RELEASE / "manual" / f"{page.stem.lower()}.txt").write_text("\n".join(blocks))
