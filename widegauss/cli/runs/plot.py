"""The plot that each run leaves."""

import io

from widegauss.training import History


def history_png(history: History, title: str, certified: float) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = [row["epoch"] for row in history]
    left.plot(epochs, [row["bound"] for row in history], ".-", label="estimated bound")
    left.plot(epochs, [row["risk"] for row in history], ".-", label="training risk")
    left.axhline(certified, color="black", linestyle=":", label=f"certificate, {certified:.4f}")
    left.set(xlabel="epoch", ylabel="error", ylim=(0, None))
    left.legend()
    right.plot(epochs, [row["kl"] for row in history], ".-", color="C2")
    right.set(xlabel="epoch", ylabel="KL (nats)", ylim=(0, None))
    figure.suptitle(title)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
