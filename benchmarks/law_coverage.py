"""Do a law's 95% intervals hold the score at ten times the compute?

Simulates ladders whose scores follow a known law, with noise that each size's runs share and noise of each run's own.
For each, it takes the run that the fit advises, and counts how often the interval holds that run's score. It does
the same for the interval of the best expected score at that compute. About 0.4 s a study, on one core.
"""

import numpy as np
from common import header, parser, row

from lehr.analysis.scaling_fit import Fit, Point
from lehr.analysis.scaling_law import Law

SMALL = Law(E=1.33, A=294, B=3276, alpha=0.62, beta=0.70)  # About the default study's.
CHINCHILLA = Law(E=1.82, A=482, B=2085, alpha=0.35, beta=0.37)
LADDERS = {
    "5 small sizes × 4 budgets": (SMALL, np.geomspace(15e3, 166e3, 5), np.geomspace(256e3, 2048e3, 4)),
    "4 small sizes × 3 budgets": (SMALL, np.geomspace(15e3, 166e3, 4), np.geomspace(256e3, 2048e3, 3)),
    "5 large sizes × 4 budgets": (CHINCHILLA, np.geomspace(1e6, 256e6, 5), np.geomspace(1e8, 64e8, 4)),
    "8 large sizes × 5 budgets": (CHINCHILLA, np.geomspace(10e6, 300e6, 8), np.geomspace(4e8, 64e8, 5)),
}
NOISES = ((0, 0.005), (0.004, 0.004), (0.006, 0.002))  # Shared and own, as standard deviations of the log score.


def holds(interval, score):
    return interval.low <= score <= interval.high


def coverage(truth, sizes, budgets, shared, own, studies):
    """Return the shares of intervals that hold the advised run's score, and the best expected score."""
    random = np.random.default_rng(1)
    held = []
    for _ in range(studies):
        noise = random.normal(0, shared, (len(sizes), 1)) + random.normal(0, own, (len(sizes), len(budgets)))
        losses = truth.loss(sizes[:, None], budgets) * np.exp(noise)
        fit = Fit([Point(sizes[size], budgets[budget], loss) for (size, budget), loss in np.ndenumerate(losses)])
        advice = fit.optimal(10 * fit.largest_flops)
        run = advice.parameters.value, advice.tokens.value
        interval = fit.predict(*run).loss
        measured = truth.loss(*run) * np.exp(random.normal(0, np.hypot(shared, own)))
        best = truth.loss(*truth.optimal(advice.flops / 6))
        held.append([holds(interval, measured), holds(advice.loss, best)])
    return np.mean(held, 0)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--studies", type=int, default=300, help="Simulated studies for each row.")
    studies = flags.parse_args().studies
    header("ladder", "shared noise", "own noise", "the advised run", "the best expected score")
    for name, ladder in LADDERS.items():
        for shared, own in NOISES:
            row(name, f"{shared:.1%}", f"{own:.1%}", *map("{:.1%}".format, coverage(*ladder, shared, own, studies)))
