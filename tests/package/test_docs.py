"""Every example in the docs runs."""

import importlib.util
import re
import shlex
import sys

import pytest
import torch
from processes import ROOT, python, torchrun

import widegauss as wg
from widegauss import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def runnable(page):
    return blocks(page, "python|toml|console")


@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one folder. A TOML block's first line names its file."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": "__main__"}
    for language, code in runnable(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "toml":
            (tmp_path / code.split()[1]).write_text(code)
        for command in re.findall(r"^\$ (.*)", code, re.MULTILINE):
            monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
            with pytest.raises(SystemExit) as stop:
                cli.main()
            assert stop.value.code == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in (*wg.__all__, *wg.nn.__all__) if name not in text] == []


@pytest.mark.parametrize("script", ["data_parallel.py", "sharded_width.py"])
def test_distributed_example(script, tmp_path):
    assert "With confidence 96.5%" in torchrun(2, ROOT / "examples" / script, cwd=tmp_path)
    assert wg.load(next(tmp_path.glob("*.safetensors"))).kl() > 0


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs the examples extra")
def test_pretrained_backbone_example(tmp_path):
    output = python(ROOT / "examples" / "pretrained_backbone.py", cwd=tmp_path)
    bound, error = (
        float(re.search(rf"{name} +(0\.\d+)", output)[1]) for name in ("bound", "Test error:")
    )
    assert error < bound < 0.3


def test_importing_needs_no_extras_and_compiles_nothing(tmp_path):
    heavy = "{'sklearn', 'torchvision', 'matplotlib', 'typer', 'scipy'}"
    code = f"import sys, widegauss; print(sorted({heavy} & set(sys.modules)))"
    assert python("-c", code, WIDEGAUSS_CACHE_DIR=str(tmp_path / "cache")).strip() == "[]"
    assert not (tmp_path / "cache").exists()
