"""Write csrc/math/coefficients.h: python tools/fit_coefficients.py | clang-format > FILE."""

from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 60
MILLS_SHIFT = 3


def mills(u: mp.mpf) -> mp.mpf:
    """(t + shift) N(-t) / d(t), at u = (t - shift) / (t + shift)."""
    if u >= 1:
        return mp.mpf(1)
    t = MILLS_SHIFT * (1 + u) / (1 - u)
    return (t + MILLS_SHIFT) * mp.ncdf(-t) / mp.npdf(t)


def of_square(f: Callable[[mp.mpf], mp.mpf]) -> Callable[[mp.mpf], mp.mpf]:
    return lambda y: f(mp.sqrt(max(y, mp.mpf(1e-30))))


def tail_quantile_gap(r: mp.mpf) -> mp.mpf:
    """(s - t) / r, where N(-t) = exp(-s^2 / 2) and r = s^(-1/2)."""
    if r < 1e-6:
        return mp.mpf(0)
    s = 1 / r**2
    return (s - mp.findroot(lambda t: mp.log(mp.ncdf(-t)) + s * s / 2, s - 1 / s)) / r


# name, what it approximates, function, interval, terms in float32 and in float64
QUARTER = (mp.pi / 4 * 1.01) ** 2
FITS = [
    ("mills", "(t + 3) N(-t) / d(t), at x = (t - 3) / (t + 3)", mills, (-1, 1), 11, 27),
    ("exp", "(e^x - 1 - x) / x^2", lambda x: mp.hyp1f1(1, 3, x) / 2, (-0.35, 0.35), 5, 11),
    ("sin", "(sin r - r) / r^3, at x = r^2", of_square(lambda r: (mp.sin(r) - r) / r**3),
     (0, QUARTER), 3, 6),
    ("cos", "(cos r - 1) / r^2, at x = r^2", of_square(lambda r: (mp.cos(r) - 1) / r**2),
     (0, QUARTER), 4, 7),
    ("atanh", "2 (atanh r - r) / r^3, at x = r^2",
     of_square(lambda r: 2 * (mp.atanh(r) - r) / r**3), (0, 0.0295), 3, 7),
    ("erf", "erf(r) / r, at x = r^2 < 1/4", of_square(lambda r: mp.erf(r) / r), (0, 0.25), 5, 9),
    ("quantile", "(s - t) / x, where N(-t) = exp(-s^2 / 2) and x = s^(-1/2); a first guess",
     tail_quantile_gap, (0, 0.9217), 7, 7),
]  # fmt: skip


def literals(values: list[mp.mpf]) -> str:
    return ", ".join(repr(float(value)) for value in values)


def by_precision(single: str, double: str) -> str:
    if single == double:
        return single
    return f"if constexpr (is_single<V>) {single}\nelse {double}"


def legendre(points: int) -> str:
    """Calls of f(node, weight) for the Gauss-Legendre rule on [0, 1]."""
    nodes, weights = mp.gauss_quadrature(points, "legendre")
    return (
        f"{{constexpr Scalar<V> nodes[] = {{{literals([(x + 1) / 2 for x in nodes])}}};\n"
        f"constexpr Scalar<V> weights[] = {{{literals([w / 2 for w in weights])}}};\n"
        f"WG_DEVICE_UNROLL\nfor (int i = 0; i < {points}; ++i) f(V(nodes[i]), V(weights[i]));}}"
    )


def main() -> None:
    print("// Written by tools/fit_coefficients.py: Chebyshev fits, highest power first.")
    print('#pragma once\n\n#include "math/scalar.h"\n\nnamespace wg {\n')
    for name, meaning, function, interval, *terms in FITS:
        calls = [
            f"return horner(x, {literals(mp.chebyfit(function, interval, n))});" for n in terms
        ]
        print(f"// {meaning}\ntemplate <class V> WG_INLINE V {name}_polynomial(V x) {{")
        print(by_precision(*calls), "}\n")
    print("// Calls f(node, weight) for a Gauss-Legendre rule on [0, 1].")
    print("template <class V, class F> WG_INLINE void gauss_legendre(F f) {")
    print(by_precision(legendre(7), legendre(15)), "}\n\n}  // namespace wg")


if __name__ == "__main__":
    main()
