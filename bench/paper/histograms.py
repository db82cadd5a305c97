"""Sampled outputs under their predicted Gaussians: python -m bench.paper.histograms."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import widegauss as wg
from bench.paper.toy import clusters
from bench.smoke import sized
from widegauss.bench.machine import write_json

DRAWS = sized(200_000, 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path("runs/paper_histograms.json")
    parser.add_argument("--out", type=Path, default=default, help="the plot goes beside it")
    out = parser.parse_args().out
    x, y = clusters(sized(6000, 100))
    net, probe = wg.WideNet(4, 1200, 3), x[:1]
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    distances = {}
    for stage, axes in zip(
        ("before training", "after training"), figure.subplots(2, 3), strict=True
    ):
        if stage == "after training":
            wg.fit(net, x, y, epochs=sized(20, 2), lr=0.02, progress=False)
        with torch.no_grad():
            M, Q = net(probe)
        outputs = net.sample(probe, draws=DRAWS, seed=0)[0]
        distances[stage] = float(wg.diagnostics.gaussian_distance(net, probe, draws=DRAWS, seed=0))
        for i, axis in enumerate(axes):
            gaussian = torch.distributions.Normal(M[0, i], Q[0, i, i].sqrt())
            grid = gaussian.loc + gaussian.scale * torch.linspace(-4.5, 4.5, 200)
            axis.hist(outputs[:, i].numpy(), bins=80, density=True, alpha=0.6, label="real draws")
            axis.plot(grid, gaussian.log_prob(grid).exp(), color="black", label="N(M, Q)")
            axis.set(title=f"output {i}, {stage}", yticks=[])
    figure.axes[0].legend(fontsize="small", loc="upper left")
    write_json(out, {"draws": DRAWS, "distance": distances})
    figure.savefig(out.with_suffix(".png"), dpi=100)
    print("Kolmogorov distance from the Gaussian:", distances)


if __name__ == "__main__":
    main()
