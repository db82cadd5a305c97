"""Write the series of GELU's tanh form, for C++ and Python: python tools/fit_gelu_series.py.

That form is phi(y) = y gate(y). With g the density of N(0, TAU) and g_n its nth derivative, least
squares gives the two columns of

    gate(y) = N(y / sqrt(TAU)) + sum over k >= 0 of gate_k * g_(2k+1)(y),
    phi(y) phi(-y) = sum over k >= 0 of bump_k * g_(2k)(y).
"""

import subprocess

import mpmath as mp
from fit_logistic_mixture import ROOT, Row, literals

mp.mp.dps = 100  # the normal equations square the condition number
TERMS = {"float32": 12, "float64": 24}
TAU = 0.5  # with which the series converge fastest
HEADING = "Written by tools/fit_gelu_series.py, which says what the columns are."


def gate(y: mp.mpf) -> mp.mpf:
    return (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (y + mp.mpf("0.044715") * y**3))) / 2


def derivatives(y: mp.mpf, count: int) -> list[mp.mpf]:
    found = [mp.mpf(0), mp.npdf(y, 0, mp.sqrt(TAU))]
    for n in range(count - 1):
        found.append(-(y * found[-1] + n * found[-2]) / TAU)
    return found[1:]


def terms(count: int) -> list[Row]:
    inputs = [mp.mpf(k) / 25 for k in range(350)]
    basis = [derivatives(y, 2 * count) for y in inputs]

    def fit(parity: int, values: list[mp.mpf]) -> mp.matrix:
        design = mp.matrix([row[parity::2] for row in basis])
        return mp.lu_solve(design.T * design, design.T * mp.matrix(values))

    gates = fit(1, [gate(y) - mp.ncdf(y, 0, mp.sqrt(TAU)) for y in inputs])
    bumps = fit(0, [-y * y * gate(y) * gate(-y) for y in inputs])
    return [(gates[k], bumps[k]) for k in range(count)]


def header(tables: dict[str, list[Row]]) -> str:
    single, double = (
        f"{{static constexpr GeluTerm<T> table[] = {{\n{literals(rows, '{}')}}};\n"
        "return table[i];}"
        for rows in tables.values()
    )
    return (
        f'// {HEADING}\n#pragma once\n\n#include "math/scalar.h"\n\nnamespace wg {{\n\n'
        f"inline constexpr double kGeluTau = {TAU};\n\n"
        "template <class T> struct GeluTerm {T gate, bump;};\n\n"
        "template <class T> inline constexpr int kGeluTerms = "
        f"is_single<T> ? {TERMS['float32']} : {TERMS['float64']};\n\n"
        "template <class T> WG_INLINE GeluTerm<T> gelu_term(int i) {\n"
        f"if constexpr (is_single<T>) {single} else {double}}}\n\n}}  // namespace wg\n"
    )


def module(tables: dict[str, list[Row]]) -> str:
    entries = "".join(
        f"torch.{name}: [\n{literals(rows, '()')}],\n" for name, rows in tables.items()
    )
    return (
        f'"""{HEADING}"""\n\nimport torch\n\nTAU = {TAU}\n# gate, bump\nTERMS = {{\n{entries}}}\n'
    )


def main() -> None:
    tables = {name: terms(count) for name, count in TERMS.items()}
    cpp, python = ROOT / "csrc/math/gelu_series.h", ROOT / "widegauss/activations/gelu_series.py"
    cpp.write_text(header(tables))
    python.write_text(module(tables))
    subprocess.run(["clang-format", "-i", cpp], check=True)
    subprocess.run(["ruff", "format", python], check=True)


if __name__ == "__main__":
    main()
