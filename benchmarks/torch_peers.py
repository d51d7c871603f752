"""Time the training steps of torchebm and ebmkit on one network, for `speed.py --torch`.

    python benchmarks/torch_peers.py MODEL.npz ROUNDS [CLOCK]

The file holds the data, each layer's weight and bias, and the last weights. Prints JSON, which
is empty if neither library is installed. CLOCK is a function of `time`, by default `perf_counter`.
It imports neither JAX nor jaxscore.
"""

import importlib.util
import json
import sys
import time


def steps_of(library: str, energy, device):
    """Each rule's loss as a function of the data: one slice, and noise of scale 0.1."""
    if library == "ebmkit":
        import ebm

        rules = (
            ebm.ExactScoreMatching(),
            ebm.SlicedScoreMatching(1),
            ebm.DenoisingScoreMatching(0.1),
        )
        return [lambda data, rule=rule: rule(energy, data).loss for rule in rules]
    from torchebm import core, losses

    class Model(core.BaseModel):
        def forward(self, x):
            return energy(x)

    model = Model(device=device)
    return [
        losses.ScoreMatching(model, device=device),
        losses.SlicedScoreMatching(model, n_projections=1, device=device),
        losses.DenoisingScoreMatching(model, noise_scale=0.1, device=device),
    ]


def measure(libraries: list[str], path: str, rounds: int, clock) -> dict:
    import numpy as np
    import torch

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    data, *params = (torch.tensor(array, device=device) for array in np.load(path).values())
    params = [array.requires_grad_() for array in params]

    def energy(x):
        h = x
        for weight, bias in zip(params[:-1:2], params[1::2], strict=True):
            h = torch.nn.functional.silu(torch.nn.functional.linear(h, weight, bias))
        return (x * x).sum(-1) / 2 - h @ params[-1]

    def timed(loss_of) -> tuple[float, float]:
        began = clock()
        loss = loss_of(data)
        torch.autograd.grad(loss, params)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return clock() - began, loss.item()

    def fastest(loss_of) -> dict:
        runs, deadline = [timed(loss_of), timed(loss_of)], time.perf_counter() + 0.1 * rounds
        while time.perf_counter() < deadline:
            runs.append(timed(loss_of))
        return dict(zip(("seconds", "loss"), min(runs), strict=True))

    labels = "exact", "sliced", "denoising"
    return {
        library: dict(zip(labels, map(fastest, steps_of(library, energy, device)), strict=True))
        for library in libraries
    }


if __name__ == "__main__":
    modules = {"torchebm": "torchebm", "ebmkit": "ebm"}
    found = [library for library, module in modules.items() if importlib.util.find_spec(module)]
    clock = getattr(time, sys.argv[3]) if len(sys.argv) > 3 else time.perf_counter
    print(json.dumps(measure(found, sys.argv[1], int(sys.argv[2]), clock) if found else {}))
