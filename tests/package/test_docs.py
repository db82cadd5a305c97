"""Every example in the docs runs."""

import importlib.util
import inspect
import re

import pytest
from manual import PAGES, run_page, runnable
from processes import ROOT, python, torchrun

import widegauss as wg


@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    assert run_page(page, tmp_path, monkeypatch) > 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def api_entries():
    """What each span of code on the API page starts with, and the arguments that it lists."""
    text = (ROOT / "docs" / "api.md").read_text()
    spans = re.findall(r"`([^`]+)`", text)
    return [re.match(r"(?:wg\.)?([\w.]*)(?:\((.*)\)$)?", span).groups() for span in spans]


def test_the_api_page_names_everything_public():
    named = {name for name, _ in api_entries()}
    named |= {name.partition(".")[0] for name in named}
    public = {*wg.__all__, *(f"nn.{name}" for name in set(wg.nn.__all__) - set(wg.__all__))}
    assert public - named == set()
    assert set(wg.features.__all__) - {name.removeprefix("features.") for name in named} == set()


def test_the_api_page_lists_each_functions_real_arguments():
    listed = {name: text for name, text in api_entries() if text is not None}
    functions = [name for name in wg.__all__ if inspect.isfunction(getattr(wg, name))]
    for name in set(functions) - {"LeakyReLU"}:
        real = inspect.signature(getattr(wg, name)).parameters
        assert re.findall(r"(?:^|, )\**([A-Za-z_]\w*)", listed[name]) == list(real), name


@pytest.mark.toolchain
@pytest.mark.parametrize("script", ["data_parallel.py", "sharded_width.py"])
def test_distributed_example(script, tmp_path):
    assert "With confidence 96.5%" in torchrun(2, ROOT / "examples" / script, cwd=tmp_path)
    assert wg.load(next(tmp_path.glob("*.safetensors"))).kl() > 0


@pytest.mark.toolchain
@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs the examples extra")
def test_pretrained_backbone_example(tmp_path):
    output = python(ROOT / "examples" / "pretrained_backbone.py", cwd=tmp_path)
    bound, error = (
        float(re.search(rf"{name} +(0\.\d+)", output)[1]) for name in ("bound", "Test error:")
    )
    assert error < bound < 0.3


def test_importing_needs_no_extras_and_compiles_nothing(tmp_path):
    heavy = "{'sklearn', 'torchvision', 'matplotlib', 'typer', 'scipy', 'pandas', 'pydantic'}"
    code = f"import sys, widegauss; print(sorted({heavy} & set(sys.modules)))"
    assert python("-c", code, WIDEGAUSS_CACHE_DIR=str(tmp_path / "cache")).strip() == "[]"
    assert not (tmp_path / "cache").exists()


def test_an_op_loads_nothing_but_the_ops():
    code = """
import sys, torch, widegauss as wg
ones = torch.ones(2, 3, requires_grad=True)
wg.output_moments(ones, 1.0, ones, 1.0)[1].sum().backward()
assert set(wg.__all__) <= set(dir(wg))
print(*{name.split(".")[1] for name in sys.modules if name.startswith("widegauss.")})
"""
    core = {"_utils", "activations", "formulas", "native", "ops", "version"}
    assert set(python("-c", code).split()) == core


def test_each_public_function_documents_its_arguments_and_its_result():
    functions = [getattr(wg, name) for name in wg.__all__]
    functions += [value for name, value in vars(wg.diagnostics).items() if name[0] != "_"]
    for function in filter(inspect.isfunction, functions):
        if function.__name__ in wg.__all__ or function.__module__ == "widegauss.diagnostics":
            signature, text = inspect.signature(function), inspect.getdoc(function)
            documented = re.findall(r"^    ([\w, ]+):", text.partition("Args:")[2], re.MULTILINE)
            assert set(signature.parameters) <= set(", ".join(documented).split(", ")), function
            assert signature.return_annotation is None or "Returns:" in text, function
