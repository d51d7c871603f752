"""Show that three predictors approach Bayes as 1/t², where the plug-in and SNML manage 1/t.

A block of counts is repeated, so that the estimate stays put while t grows.
"""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxscore.sequential as seq

BLOCK = [5, 2, 0, 3, 0]
data = np.tile(BLOCK, 1025)
sizes = len(BLOCK) * 2 ** np.arange(2, 11)  # At each of these steps the next count is 5.

# The smallest errors are near 1e-9, which float32 cannot resolve.
with jax.enable_x64(True):
    kinds = seq.PlugIn, seq.SNML, seq.Averaged, seq.Flattened, seq.JointSNML, seq.Bayes
    runs = {kind.__name__: seq.prequential(kind(seq.Poisson()), data) for kind in kinds}
    losses = {label: np.asarray(run.losses)[sizes] for label, run in runs.items()}
exact = losses.pop("Bayes")

figure = Figure(figsize=(6.5, 4.6), layout="constrained")
axes, slopes = figure.subplots(), {}
for (label, loss), style in zip(losses.items(), ["o-", "x--", "s-", "^-", "v-"], strict=True):
    errors = np.abs(np.expm1(exact - loss))
    slopes[label] = np.polyfit(np.log(sizes[3:]), np.log(errors[3:]), 1)[0]
    axes.loglog(sizes, errors, style, label=f"{label}, slope {slopes[label]:.2f}")
    print(f"{label:10} slope {slopes[label]:.2f}")
axes.set(xlabel="observations t", ylabel="relative error in the probability of 5")
axes.set_title("Poisson counts: the error against exact Bayes")
axes.legend()
picture = Path("convergence.png").resolve()
figure.savefig(picture, dpi=130)
print(f"Saved {picture}")
