"""Write the Gumbel mixture's tables, for C++ and Python: python tools/fit_gumbel_mixture.py.

A Gumbel variable is a standard exponential one plus -log Gamma(2). A few Gaussians, each a row
(weight, mean, variance), stand for the second term. The exponential keeps the right tail's shape.

Least squares fits the survival function in relative terms, and the density and its slope. The
weights sum to 1, and the mean is Euler's constant. The fit also holds the height of the right
tail, and E[exp(-G)], which set the probability of a rare class.
"""

import subprocess
from pathlib import Path

import numpy as np
from scipy import optimize, special

ROOT = Path(__file__).resolve().parents[1]
HEADING = "Written by tools/fit_gumbel_mixture.py, which says what the columns are."
WEIGHTS = [0.265608, 0.460017, 0.229187, 0.042667, 0.002521]
MEANS = [-1.077852, -0.472837, 0.181962, 0.846283, 1.200433]
DEVIATIONS = [0.426264, 0.555280, 0.746622, 1.052332, 1.600661]
GRID = np.linspace(-5, 14, 381)[:, None]


def unpacked(free: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    log_weights, means, log_deviations = free.reshape(3, -1)
    weights = special.softmax(log_weights)
    return weights, means + np.euler_gamma - 1 - weights @ means, np.exp(log_deviations)


def residuals(free: np.ndarray) -> np.ndarray:
    weights, means, sigma = unpacked(free)
    z, x = (GRID - means) / sigma, np.exp(-GRID[:, 0])
    density = np.exp(sigma**2 / 2 - z * sigma + special.log_ndtr(z - sigma)) @ weights
    survival = special.ndtr(-z) @ weights + density
    slope = np.exp(-z * z / 2) / np.sqrt(2 * np.pi) / sigma @ weights - density
    true_density = x * np.exp(-x)
    heights = [weights @ np.exp(sign * means + sigma**2 / 2) for sign in (1, -1)]
    return np.concatenate(
        [
            survival / -np.expm1(-x) - 1,
            (density - true_density) / -np.expm1(-x),
            0.3 * (slope - true_density * (x - 1)),
            [10 * (heights[0] - 1), 10 * (heights[1] / 2 - 1)],
        ]
    )


def components() -> list[tuple[float, float, float]]:
    start = np.concatenate([np.log(WEIGHTS), MEANS, np.log(DEVIATIONS)])
    fit = optimize.least_squares(residuals, start, xtol=1e-14, ftol=1e-14, gtol=1e-14)
    print(f"The survival function is within {abs(fit.fun[: len(GRID)]).max():.1e}, relatively.")
    weights, means, sigma = unpacked(fit.x)
    return list(zip(weights.tolist(), means.tolist(), (sigma**2).tolist(), strict=True))


def header(rows: list[tuple[float, float, float]]) -> str:
    """The last column is the component's share of the right tail's height."""
    table = "".join(f"{{{w}, {m}, {v}, {float(w * np.exp(m + v / 2))}}},\n" for w, m, v in rows)
    return (
        f'// {HEADING}\n#pragma once\n\n#include "math/scalar.h"\n\nnamespace wg {{\n\n'
        "struct GumbelComponent {double weight, mean, variance;\n"
        "double tail; // weight * exp(mean + variance / 2)\n};\n\n"
        f"inline constexpr int kGumbelComponents = {len(rows)};\n\n"
        "WG_INLINE constexpr GumbelComponent gumbel_component(int i) {\n"
        f"constexpr GumbelComponent table[] = {{\n{table}}};\nreturn table[i];}}\n\n"
        "}  // namespace wg\n"
    )


def main() -> None:
    rows = components()
    cpp = ROOT / "csrc/math/gumbel_mixture.h"
    python = ROOT / "widegauss/formulas/gumbel_mixture.py"
    cpp.write_text(header(rows))
    python.write_text(f'"""{HEADING}"""\n\n# weight, mean, variance\nCOMPONENTS = {rows}\n')
    subprocess.run(["clang-format", "-i", cpp], check=True)
    subprocess.run(["ruff", "format", python], check=True)


if __name__ == "__main__":
    main()
