"""Score improper priors with the Fisher metric.

After t observations, the risk of a prior's predictions exceeds that of Jeffreys' prior by about
score/t² (Komaki 2006). So a prior whose score is negative everywhere predicts better.
"""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxscore as js

figure = Figure(figsize=(9, 3.6), layout="constrained")
left, right = figure.subplots(1, 2)

# A normal mean in five dimensions, whose Fisher information is the identity.
radii = np.linspace(0.7, 5, 100)
means = radii[:, None] * np.eye(5)[0]
priors = {
    "Jeffreys: flat": lambda _, mean: 0.0,
    "Stein: |θ|⁻³": lambda _, mean: -1.5 * jnp.log(mean @ mean),
    "standard normal": lambda _, mean: -mean @ mean / 2,
}
rule = js.Riemannian(lambda mean: 1.0)
curves = [js.score(rule, log_prior, None, means) for log_prior in priors.values()]
left.plot(radii, np.transpose(curves), label=list(priors))
left.set(title="A normal mean θ in five dimensions", xlabel="|θ|", ylabel="score of the prior")
left.legend()

# A normal mean and standard deviation, with the priors σ⁻ᶜ. Their score is the same everywhere.
rule = js.Riemannian(lambda theta: jnp.array([1, 2]) / theta[1] ** 2)
powers = np.linspace(-0.5, 2.5, 61)
score_of = jax.vmap(lambda c: rule(lambda theta: -c * jnp.log(theta[1]), jnp.array([0.0, 1.0])))
scores = np.asarray(jax.jit(score_of)(powers))
print(f"The best prior is σ^-{powers[scores.argmin()]:.0f}, with the score {scores.min():.2f}.")
right.plot(powers, scores)
right.plot(2, 0, "o", color="k")
right.annotate("Jeffreys", (2, 0), (-55, 3), textcoords="offset points")
right.set(title="A normal mean and scale, with the prior σ⁻ᶜ", xlabel="c")
figure.savefig("priors.png", dpi=130)
