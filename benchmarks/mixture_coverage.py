"""Does the 95% interval hold the true gain of the advised mixture over equal weights?

Simulates the runs of `lehr sweep --mixtures` with known scores, noise that a run's scores share and noise of each
score's own, and a fresh draw of held-out documents for each study. Only the first truth has the law's own form.
About 0.04 s a study, on one core.
"""

import numpy as np
from common import header, parser, row

from lehr.analysis.mixture_fit import Budget, MixtureFit, spanning_mixtures

DOCUMENTS = 32


def logarithm(shares, slopes):
    """The law itself, with the first two sources helping each other."""
    helped = np.zeros_like(shares)
    helped[..., :2] = shares[..., 1::-1]
    return 2.2 - slopes * np.log(shares + 0.003) - 0.1 * helped


def power(shares, slopes):
    """A power of the source's own share and a little of the others'."""
    return 1.4 + slopes / 0.3 * (0.02 + 0.98 * shares) ** -0.3


def exponential(shares, slopes):
    """The form of Ye et al. 2024."""
    return 2.2 + 3 * slopes * np.exp(-4 * shares)


# A truth, the range of the sources' slopes, the sources, the mixtures, and the noise of the log score.
STUDIES = (
    (logarithm, (0.08, 0.25), 4, 16, 0.004),
    (logarithm, (0.08, 0.25), 4, 12, 0.004),
    (logarithm, (0.08, 0.25), 2, 8, 0.004),
    (logarithm, (0.08, 0.25), 8, 24, 0.004),
    (logarithm, (0.08, 0.25), 4, 16, 0.012),
    (logarithm, (0.2, 0.2), 4, 16, 0.004),  # Equal weights are nearly the best.
    (power, (0.08, 0.25), 4, 16, 0.004),
    (power, (0.2, 0.2), 4, 16, 0.004),
    (exponential, (0.08, 0.25), 4, 16, 0.004),
)


def coverage(truth, slope_range, sources, mixtures, noise, studies):
    """Return the shares of intervals that hold the true gain, and that claim a gain where there is none."""
    random = np.random.default_rng(3)
    shares = np.array(spanning_mixtures(sources, mixtures), float)
    shares /= shares.sum(1, keepdims=True)
    budget, equal = Budget(1e6, np.full(sources, 1e9)), np.full(sources, 1 / sources)
    outcomes = []
    for _ in range(studies):
        slopes = random.uniform(*slope_range, sources)
        of_runs = random.normal(0, noise / 2, (mixtures, 1)) + random.normal(0, noise, (mixtures, sources))
        of_documents = slopes * random.normal(1, 0.15, (DOCUMENTS, 1, sources))  # Some gain more from their source.
        bits = np.stack([truth(shares, each) for each in of_documents]) * np.exp(of_runs)
        items = [np.stack([each.T, np.ones_like(each.T)], 1) for each in np.moveaxis(bits, 2, 0)]
        advice = MixtureFit(shares, bits.mean(0), equal, range(sources), budget).advise(budget, items)
        gain = (truth(equal, slopes) - truth(advice.shares, slopes)).mean()
        outcomes.append([advice.low <= gain <= advice.high, gain <= 0 < advice.low])
    return np.mean(outcomes, 0)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--studies", type=int, default=400, help="Simulated studies for each row.")
    studies = flags.parse_args().studies
    header("truth", "slopes", "sources", "mixtures", "noise", "covered", "false gains")
    for truth, (low, high), *design, noise in STUDIES:
        found = coverage(truth, (low, high), *design, noise, studies)
        row(truth.__name__, f"{low} to {high}", *design, f"{noise:.1%}", *map("{:.1%}".format, found))
