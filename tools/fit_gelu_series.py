"""Write the series of GELU's tanh form, for C++ and Python: python tools/fit_gelu_series.py.

That form is phi(y) = y gate(y). With g the density of N(0, TAU) and g_n its nth derivative, least
squares gives the two columns of

    gate(y) = N(y / sqrt(TAU)) + sum over k >= 0 of gate_k * g_(2k+1)(y),
    phi(y) phi(-y) = sum over k >= 0 of bump_k * g_(2k)(y).
"""

import mpmath as mp
from tables import Row, write_header, write_module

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


def main() -> None:
    tables, columns = {name: terms(count) for name, count in TERMS.items()}, "gate, bump"
    cpp, python = "csrc/math/gelu_series.h", "widegauss/activations/gelu_series.py"
    tau = f"inline constexpr double kGeluTau = {TAU};\n\n"
    write_header(cpp, HEADING, tables, "GeluTerm", columns, "gelu_term", tau)
    write_module(python, HEADING, tables, "TERMS", columns, f"TAU = {TAU}\n")


if __name__ == "__main__":
    main()
