"""Write the Gumbel distribution's fit, for C++ and Python: python tools/fit_gumbel.py.

A Gumbel variable has the moment-generating function Gamma(1 - u). The fit is a Gaussian's times

    first / (1 - u) + second * 2 / (2 - u) + the sum over j of hermite[j] * u^j.

The poles are exponential variables, which keep the right tail's shape, and the powers are the
Gaussian's own derivatives. More Gaussian noise only adds to its variance, so one fit serves all.

Least squares fits the survival function in relative terms, and the density and its slope. It also
weighs the left tail by exp(-t), as the probability of a rare class does.
"""

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy import optimize, special
from tables import write_cpp, write_python

HEADING = "Written by tools/fit_gumbel.py, which says what the numbers are."
DEGREE = 8
START = (-1.6, 0.77)  # the Gaussian's mean and deviation; the fit has many local minima
GRID = np.linspace(-7, 12, 381)
RATE = np.exp(-GRID)
SURVIVAL = -np.expm1(-RATE)


def weighted(survival: np.ndarray, density: np.ndarray, slope: np.ndarray) -> np.ndarray:
    weights = 1 / SURVIVAL + RATE / 4
    return np.concatenate([weights * survival, weights * density, 0.3 * (1 + RATE / 4) * slope])


def fit_at(mean: float, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """The residuals, and the coefficients but for hermite[0], which makes the mass 1."""
    z = (GRID - mean) / sigma
    bell = np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    g = [special.ndtr(-z), *(bell * hermevander(z, DEGREE + 1).T / sigma ** np.c_[1 : DEGREE + 3])]
    columns = []
    for k in (1, 2):
        tail = np.exp((k * sigma) ** 2 / 2 - k * z * sigma + special.log_ndtr(z - k * sigma))
        columns.append(weighted(tail, k * tail - g[1], k * (g[1] - k * tail) + g[2]))
    columns += [weighted(g[j], g[j + 1], -g[j + 2]) for j in range(1, DEGREE + 1)]
    density = RATE * np.exp(-RATE)
    wanted = weighted(SURVIVAL - g[0], density - g[1], density * (RATE - 1) + g[2])
    design = np.stack(columns, 1)
    coefficients = np.linalg.lstsq(design, wanted, rcond=None)[0]
    return design @ coefficients - wanted, coefficients


def fitted() -> dict[str, float | list[float]]:
    mean, sigma = optimize.least_squares(lambda gaussian: fit_at(*gaussian)[0], START).x.tolist()
    residuals, coefficients = fit_at(mean, sigma)
    print(f"The survival function is within {abs(residuals[: len(GRID)]).max():.1e}, relatively.")
    first, second, *hermite = coefficients.tolist()
    hermite.insert(0, 1 - first - second)
    return {
        "mean": mean,
        "variance": sigma**2,
        "first": first,
        "second": second,
        "hermite": hermite,
    }


def header(fit: dict[str, float | list[float]]) -> str:
    *numbers, (_, hermite) = fit.items()
    constants = "".join(f"inline constexpr double kGumbel{k.title()} = {v};\n" for k, v in numbers)
    return (
        f"{constants}inline constexpr int kGumbelDegree = {DEGREE};\n\n"
        "WG_INLINE constexpr double gumbel_hermite(int j) {\n"
        f"constexpr double table[] = {{{str(hermite)[1:-1]}}};\nreturn table[j];}}"
    )


def main() -> None:
    fit = fitted()
    write_cpp("csrc/math/gumbel.h", HEADING, header(fit))
    constants = "".join(f"{name.upper()} = {value}\n" for name, value in fit.items())
    write_python("widegauss/formulas/gumbel.py", HEADING, constants)


if __name__ == "__main__":
    main()
