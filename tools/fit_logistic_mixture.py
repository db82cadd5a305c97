"""Write the logistic mixture's tables, for C++ and Python: python tools/fit_logistic_mixture.py.

A logistic variable is a normal one whose variance tau is random, with a known density (Andrews and
Mallows 1974). A Gaussian quadrature rule for that density gives

    sigmoid(y) = sum of weight * N(y / sqrt(tau)),

with positive weights. The bump softplus(y) softplus(-y) is then fitted by least squares as

    sum of weight * (bump * g(y) + bump_curvature * g''(y)),    g the density of N(0, tau).
"""

import mpmath as mp
from tables import Row, write_header, write_module

mp.mp.dps = 40
COMPONENTS = {"float32": 8, "float64": 20}
SHIFT = 1.5  # the rule is in (tau + SHIFT)^(-1/2), in which it converges fastest
HEADING = "Written by tools/fit_logistic_mixture.py, which says what the columns are."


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


def main() -> None:
    tables = {name: components(count) for name, count in COMPONENTS.items()}
    columns = "tau, weight, bump, bump_curvature"
    write_header(
        "csrc/math/mixture.h", HEADING, tables, "MixtureComponent", columns, "mixture_component"
    )
    write_module("widegauss/activations/mixture.py", HEADING, tables, "MIXTURES", columns)


if __name__ == "__main__":
    main()
