"""Programs that follow a released manual run, and stored objects find the names that they hold."""

import importlib
import json
import operator
import os

import pytest
from manual import run_page
from processes import ROOT, python
from released_programs import FIXTURES, arguments

# What the last release's API page names. Three warnings have become refusals since.
DOCUMENTED = json.loads((FIXTURES / "release3" / "names.json").read_text())
REMOVED = ("DeclaredRowsWarning", "DependenceWarning", "RepeatsWarning")
PATHS = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "package")])


def same_default(old, new):
    """A function's own name is no part of a call."""
    return old in (None, new) or (old.startswith("<function") and new.startswith("<function"))


def keeps(old, new):
    """Whether every call that bound to the `old` arguments means the same with the `new` ones."""
    defaults = {name: default for name, _, default in new}
    positional = [name for name, kind, _ in old if kind.startswith("POSITIONAL")]
    known = {name for name, _, _ in old}
    return (
        [name for name, _, _ in new[: len(positional)]] == positional
        and all(name in defaults and same_default(was, defaults[name]) for name, _, was in old)
        and all(name in known or default or "VAR" in kind for name, kind, default in new)
    )


def test_every_documented_name_takes_its_released_arguments():
    for name, old in DOCUMENTED.items():
        module, _, attribute = name.partition(":")
        if attribute not in REMOVED:
            value = operator.attrgetter(attribute)(importlib.import_module(module))
            assert old is None or keeps(old, arguments(value)), name


def test_that_check_notices_a_change():
    old = arguments(lambda x, *, epochs=20: 0)
    assert keeps(old, arguments(lambda x, *, epochs=20, more=1: 0))
    for new in (lambda y, *, epochs=20: 0, lambda x, *, epochs=5: 0, lambda x, z, *, epochs=20: 0):
        assert not keeps(old, arguments(new))


@pytest.mark.parametrize(
    "page", sorted(FIXTURES.glob("*/manual/*")), ids=lambda p: f"{p.parents[1].name}-{p.stem}"
)
def test_the_programs_of_a_released_manual_run(page, tmp_path, monkeypatch):
    assert run_page(page, tmp_path, monkeypatch) > 0


def test_importing_registers_every_released_op_with_its_schema():
    code = "import torch, widegauss; print(*torch._C._jit_get_all_schemas(), sep='\\n')"
    registered = set(python("-c", code).splitlines())
    for release in ("release2", "release3"):
        schemas = json.loads((FIXTURES / release / "results.json").read_text())["schemas"]
        assert set(schemas) - registered == set()


@pytest.mark.parametrize("release", ["release1", "release2", "release3"])
def test_pickled_networks_open_in_a_new_process_and_draw_as_they_did(release):
    code = """
import json, sys, torch
nets = torch.load(sys.argv[1], weights_only=False)
from release3_extras import drawn_outputs
print(json.dumps(drawn_outputs(nets)))
"""
    path = FIXTURES / release / "networks.pickle"
    drawn = json.loads(python("-c", code, path, PYTHONPATH=PATHS))
    expected = json.loads(path.with_suffix(".json").read_text())
    assert drawn == {name: pytest.approx(values, abs=1e-5) for name, values in expected.items()}
