"""Write the logistic mixture's tables, for C++ and Python: python tools/fit_logistic_mixture.py.

A logistic variable is a normal one whose variance tau is random, with a known density (Andrews and
Mallows 1974). A Gaussian quadrature rule for that density gives

    sigmoid(y) = sum of weight * N(y / sqrt(tau)),

with positive weights. The bump softplus(y) softplus(-y) is then fitted by least squares as

    sum of weight * (bump * g(y) + bump_curvature * g''(y)),    g the density of N(0, tau).
"""

import subprocess
from pathlib import Path

import mpmath as mp

mp.mp.dps = 40
ROOT = Path(__file__).resolve().parents[1]
COMPONENTS = {"float32": 8, "float64": 20}
SHIFT = 1.5  # the rule is in (tau + SHIFT)^(-1/2), in which it converges fastest
HEADING = "Written by tools/fit_logistic_mixture.py, which says what the columns are."
Row = tuple[mp.mpf, ...]


def mixing_density(tau: mp.mpf) -> mp.mpf:
    return mp.fsum((-1) ** (n + 1) * n * n * mp.exp(-n * n * tau / 2) for n in range(1, 80))


def gaussian_rule(count: int) -> list[tuple[mp.mpf, mp.mpf]]:
    """Pairs (tau, weight), by Stieltjes's procedure on a fine trapezoid rule in log tau."""
    taus = [mp.exp(mp.mpf(k) / 50) for k in range(-140, 270)]
    points = [1 / mp.sqrt(tau + SHIFT) for tau in taus]
    masses = [tau * mixing_density(tau) for tau in taus]
    total = mp.fsum(masses)
    previous, current = [mp.mpf(0)] * len(taus), [mp.sqrt(mass / total) for mass in masses]
    jacobi, norm = mp.zeros(count), mp.mpf(0)
    for k in range(count):
        jacobi[k, k] = centre = mp.fdot(points, [p * p for p in current])
        rest = [
            (x - centre) * p - norm * q for x, p, q in zip(points, current, previous, strict=True)
        ]
        norm = mp.norm(rest)
        previous, current = current, [p / norm for p in rest]
        if k + 1 < count:
            jacobi[k, k + 1] = jacobi[k + 1, k] = norm
    nodes, vectors = mp.eigsy(jacobi)
    return sorted((1 / nodes[k] ** 2 - SHIFT, vectors[0, k] ** 2) for k in range(count))


def components(count: int) -> list[Row]:
    rule, inputs = gaussian_rule(count), [mp.mpf(k) / 8 for k in range(400)]

    def basis(y: mp.mpf) -> list[mp.mpf]:
        densities = [weight * mp.npdf(y, 0, mp.sqrt(tau)) for tau, weight in rule]
        bends = [(y * y / tau - 1) / tau for tau, _ in rule]
        return densities + [g * bend for g, bend in zip(densities, bends, strict=True)]

    design = mp.matrix([basis(y) for y in inputs])
    bump = mp.matrix([mp.log1p(mp.exp(y)) * mp.log1p(mp.exp(-y)) for y in inputs])
    with mp.workdps(100):  # the normal equations square the condition number
        fit = mp.lu_solve(design.T * design, design.T * bump)
    return [(*rule[k], fit[k], fit[count + k]) for k in range(count)]


def literals(rows: list[Row], brackets: str) -> str:
    opening, closing = brackets
    return "".join(f"{opening}{', '.join(repr(float(x)) for x in row)}{closing},\n" for row in rows)


def header(tables: dict[str, list[Row]]) -> str:
    single, double = (
        f"{{static constexpr MixtureComponent<T> table[] = {{\n{literals(rows, '{}')}}};\n"
        "return table[i];}"
        for rows in tables.values()
    )
    return (
        f'// {HEADING}\n#pragma once\n\n#include "math/scalar.h"\n\nnamespace wg {{\n\n'
        "template <class T> struct MixtureComponent {T tau, weight, bump, bump_curvature;};\n\n"
        "template <class T> inline constexpr int kMixtureComponents = "
        f"is_single<T> ? {COMPONENTS['float32']} : {COMPONENTS['float64']};\n\n"
        "template <class T> WG_INLINE MixtureComponent<T> mixture_component(int i) {\n"
        f"if constexpr (is_single<T>) {single} else {double}}}\n\n}}  // namespace wg\n"
    )


def module(tables: dict[str, list[Row]]) -> str:
    entries = "".join(
        f"torch.{name}: [\n{literals(rows, '()')}],\n" for name, rows in tables.items()
    )
    return (
        f'"""{HEADING}"""\n\nimport torch\n\n'
        f"# tau, weight, bump, bump_curvature\nMIXTURES = {{\n{entries}}}\n"
    )


def main() -> None:
    tables = {name: components(count) for name, count in COMPONENTS.items()}
    cpp, python = ROOT / "csrc/math/mixture.h", ROOT / "widegauss/activations/mixture.py"
    cpp.write_text(header(tables))
    python.write_text(module(tables))
    subprocess.run(["clang-format", "-i", cpp], check=True)
    subprocess.run(["ruff", "format", python], check=True)


if __name__ == "__main__":
    main()
