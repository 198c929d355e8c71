"""Do 16 small runs find a good mixture of four languages?

Runs `lehr sweep --mixtures 16` on English, German, Hindi and Chinese, and prints how well the law predicts mixtures
that it was not fitted to, beside RegMix's linear model and the exponential of Ye et al. For two metrics, it then trains
the runs of `lehr predict --add` and the best of the 16 at that size, with three seeds each. About 7 core-minutes.
"""

import tempfile
from pathlib import Path

import numpy as np
from common import build, header, parser, project, row
from scipy.optimize import least_squares

from lehr.analysis.verdict import compare, group_of
from lehr.commands.predict import add_mixture_runs
from lehr.commands.sweep import sweep
from lehr.params.load import read_yaml
from lehr.report.summary_file import load_summary

FILES = {"en": "novels/train.jsonl.gz", "de": "text-de/*.jsonl", "hi": "text-hi/*.jsonl", "zh": "text-zh/*.jsonl"}
METRICS = (None, {"en": 1, "de": 1, "hi": 6, "zh": 2})
SEEDS = (0, 1, 2)


def small_runs(root, data):
    """Return the params of the 16 runs."""
    params = {
        "runtime": {"threads": 1, "compile": False, "on_code_change": "keep"},
        "sources": {name: {"path": str(data / path), "validation": "100kB"} for name, path in FILES.items()},
        "tokenizers": {"bpe": {"train_on": dict.fromkeys(FILES, 1), "vocab_size": 2048, "sample_bytes": "2MB"}},
        "defaults": {"model": {"layers": 1, "width": 32, "heads": 2, "feed_forward": 64, "context": 64}},
    }
    params["defaults"]["tokens"] = "300k"
    sweep(project(root, params), [], None, "", "", dry_run=False, mixtures=16)
    return read_yaml(root / "params.yaml")


def built(root, params):
    build(root, params)
    return load_summary(root / "results")


def linear(shares, scores, others):
    return others @ np.linalg.lstsq(shares, scores)[0]


def exponential(shares, scores, others):
    def law(coefficients, at):
        return coefficients[0] + np.exp(at @ coefficients[1:])

    return law(least_squares(lambda each: law(each, shares) - scores, [1, 0, 0, 0, 0]).x, others)


def by_summary(law, shares):
    """Work a law out from its coefficients in summary.json."""
    own = shares[:, list(FILES).index(law.own)]
    return shares @ [law.t[name] for name in FILES] - law.k * np.log(own + law.epsilon)


def predictions(root, params):
    """Print each form's errors on the 16 as each is left out, and on 8 random mixtures that are trained afterwards."""
    law = built(root, params).mixture_law
    weights = np.random.default_rng(0).dirichlet([2] * len(FILES), 8).round(3).tolist()
    like = params["runs"]["mix-01"]
    more = {f"new-{n}": like | {"mixture": dict(zip(FILES, each, strict=True))} for n, each in enumerate(weights)}
    summary = built(root, params | {"runs": params["runs"] | more})
    points = summary.mixture_law.points
    shares = np.array([[point.mixture[name] for name in FILES] for point in points])
    scores = np.array([[summary.models[point.models[0]].evals[name]["bpb"] for name in FILES] for point in points])

    def errors(predicted, measured):
        of_mean = abs(predicted.mean(1) / measured.mean(1) - 1)
        return of_mean.mean(), of_mean.max(), abs(predicted / measured - 1).mean(0).max()

    def show(form, left_out, predicted):
        row(form, *map("{:.2%}".format, [*left_out, *errors(predicted, scores[16:])]))

    header("form", "left out: mean", "worst", "hardest language", "8 new: mean", "worst", "hardest language")
    own = (law.holdout.error, law.holdout.worst_error, max(law.holdout.by_score.values()))
    show("lehr", own, np.column_stack([by_summary(law.scores[name], shares[16:]) for name in FILES]))
    for form in (exponential, linear):

        def predict(fitted, others, form=form):
            return np.column_stack([form(shares[fitted], each[fitted], shares[others]) for each in scores.T])

        left_out = np.vstack([predict(np.delete(np.arange(16), index), [index]) for index in range(16)])
        show(form.__name__, errors(left_out, scores[:16]), predict(slice(16), slice(16, None)))


def advice(root, params, metric):
    """Print how the advised mixture does at the larger size, against the equal one and the best of the 16."""
    params = params | {"report": {"metric": metric}}
    summary = built(root, params)
    law = summary.mixture_law
    add_mixture_runs(project(root, params), summary, law, [], "advised")
    added = read_yaml(root / "params.yaml")["runs"]
    best = min(law.points, key=lambda point: point.loss).models[0]
    larger = {"advised": added["advised"], "equal": added["advised-equal"]}
    larger[best] = added["advised"] | {"mixture": added[best]["mixture"]}
    seeded = {f"large-{name}-seed{seed}": run | {"seed": seed} for name, run in larger.items() for seed in SEEDS}
    summary = built(root, params | {"runs": params["runs"] | seeded})
    groups = {name: group_of(summary, [f"large-{name}-seed{seed}" for seed in SEEDS]) for name in larger}

    print(f"\n{metric or 'The plain mean'}: the law advises {law.best.mixture}, with a gain of {law.best.gain}.\n")
    header("mixture", "parameters", "bits per byte", "the advised less this", "95% interval")
    for name, group in groups.items():
        change = compare(group, groups["advised"], summary.metric)[0][law.metric]
        interval = "" if change.low is None else f"{change.low:+.4f} to {change.high:+.4f}"
        row(larger[name]["mixture"], group[0].model.parameters, f"{change.first:.4f}", f"{change.value:+.4f}", interval)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--keep", type=Path, help="A folder to build in. A second run there trains nothing again.")
    arguments = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch) / "mixtures").resolve()
        study = small_runs(folder, arguments.data)
        predictions(folder, study)
        for weights in METRICS:
            advice(folder, study, weights)
