"""The CUDA kernels' own source and launch geometry, run on the CPU under sanitizers."""

import shutil
from contextlib import closing

import pytest
import torch
from comparison import Comparison
from emulator import Emulator, EmulatorError, build_emulator
from kernel_cases import CASES, RELU, TOLERANCES, every_case, layer

from widegauss.native import BuildError
from widegauss.native.build import source_folder
from widegauss.ops.selftest import Inputs

pytestmark = pytest.mark.toolchain

# The first is a GPU's. The second gives small inputs long slices, as large ones have on a GPU,
# and a grid that overflows.
GEOMETRIES = {"gpu": {}, "narrow": {"wanted_blocks": 2, "grid_limit": 3}}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    built = {}

    def get(sanitizer):
        if sanitizer not in built:
            try:
                built[sanitizer] = build_emulator(sanitizer, tmp_path_factory.mktemp(sanitizer))
            except BuildError as error:  # or each test would compile again
                built[sanitizer] = error
        if isinstance(built[sanitizer], BuildError):
            raise built[sanitizer]
        return built[sanitizer]

    return get


@pytest.fixture(scope="module", params=["address", "thread"])
def emulators(request, program):
    found = [
        Emulator(program(request.param), both_orders=request.param == "address", **geometry)
        for geometry in GEOMETRIES.values()
    ]
    yield found
    for emulator in found:
        emulator.close()


@pytest.fixture
def emulator(program):
    with closing(Emulator(program("address"))) as emulator:
        yield emulator


def on(emulator):
    return Comparison(emulator, lambda tensor: tensor)


@every_case
def test_matches_the_reference(emulators, name, dtype):
    for emulator in emulators:
        assert CASES[name](on(emulator), Inputs(dtype)) < TOLERANCES[dtype]


@pytest.mark.parametrize("outputs", [2, 17])
def test_reads_past_two_to_the_31_elements(emulator, outputs):
    tensors = layer(Inputs(torch.float32), 3, 9, outputs)
    far = torch.empty_strided((3, 9), (2**30 + 4, 1), dtype=torch.bfloat16)  # reserved, not touched
    tensors[:2] = far.copy_(tensors[0]), tensors[1].bfloat16()
    assert on(emulator).output_moments(tensors, RELU) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("classes", [2, 5])
def test_a_bad_label_gives_nan_in_its_own_row(emulators, classes):
    M, Q, _ = Inputs(torch.float32).classification(5, classes)
    target, bad = torch.tensor([0, -1, 1, classes, 0]), [False, True, False, True, False]
    args = (M, Q, target, torch.tensor(1), torch.arange(classes - 2) + 2**29, 8, False)
    for emulator in emulators:
        alone, with_slopes = (emulator.error_probability(*args, on) for on in (False, True))
        for result in (*alone, *with_slopes):
            nan = result.reshape(5, -1).isnan()
            assert nan.all(1).tolist() == nan.any(1).tolist() == bad


@pytest.mark.parametrize(("which", "value"), [(1, -1), (1, torch.nan), (0, torch.nan)])
@pytest.mark.parametrize(("rows", "outputs"), [(3, 3), (3, 10), (3, 17)])
def test_an_invalid_unit_gives_nan_in_its_own_row(emulator, rows, outputs, which, value):
    tensors = layer(Inputs(torch.float32), rows, 40, outputs)
    tensors[which][1, 7] = value
    for result in emulator.output_moments(*tensors, 0, 0.0, False):
        nan = result.flatten(1).isnan()
        assert nan.all(1).tolist() == nan.any(1).tolist() == [row == 1 for row in range(rows)]


def test_draws_do_not_depend_on_the_batch(emulator):
    mean, var, *weights = layer(Inputs(torch.float32), 7, 8300, 2)
    seed = torch.tensor(9)
    whole = emulator.conditional_moments(mean, var, *weights, seed, [2, 0, 0, 0], 8, 0, 0.0)
    part = emulator.conditional_moments(mean[5:], var[5:], *weights, seed, [2, 5, 0, 4], 3, 0, 0.0)
    assert all(torch.equal(a[5:, 4:7], b) for a, b in zip(whole, part, strict=True))


MUTATIONS = {
    "removed barrier": (
        ("thread", "output_moments.cu", "__syncthreads();  // the tile is free", ""),
        "ThreadSanitizer: data race",
    ),
    "one past the end": (
        ("address", "output_moments.cu", "row() < p.in.rows ?", "row() <= p.in.rows ?"),
        "AddressSanitizer: heap-buffer-overflow",
    ),
}


@pytest.mark.parametrize(("mutation", "report"), MUTATIONS.values(), ids=MUTATIONS)
def test_a_planted_fault_is_caught(program, tmp_path, mutation, report):
    sanitizer, name, sound, faulty = mutation
    sources = shutil.copytree(source_folder(), tmp_path / "csrc")
    path = sources / "cuda" / name
    assert path.read_text().count(sound) == 1
    path.write_text(path.read_text().replace(sound, faulty))
    objects = {o.stem: o for o in program(sanitizer).parent.glob("*.o") if o.stem != path.stem}
    mutant = build_emulator(sanitizer, tmp_path, sources, objects)
    with (
        closing(Emulator(mutant, **GEOMETRIES["narrow"])) as emulator,
        pytest.raises(EmulatorError, match=report),
    ):
        CASES["output_moments-33-515-2"](on(emulator), Inputs(torch.float32))
