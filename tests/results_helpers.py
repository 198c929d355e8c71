"""Studies whose scores follow a known law, so that reports can be tested without training anything."""

import json
import math
import zlib

import numpy as np

from lehr.analysis.intervals import standard_error
from lehr.analysis.mixture_fit import spanning_mixtures
from lehr.analysis.scores import Score, Scores
from lehr.params.load import check_params
from lehr.params.training import TrainingConfig
from lehr.pipeline.plan.build import plan
from lehr.pipeline.project import Project
from lehr.pipeline.store.sources_lock import Lock
from lehr.report.summarise import Stage, summarise

BYTES_A_TOKEN = {"bpe": 3.0, "bytes": 1.0}


def true_loss(parameters, tokens):
    return 1.2 + 12 / parameters**0.3 + 60 / tokens**0.35


def study(widths=(32, 64, 128, 256), budgets=(1, 2, 4), **sections):
    """A ladder's params: a trunk of 8 units for each width, and a cooldown for each smaller budget."""
    unit = 128_000
    return {
        "sources": {"notes": {"path": "notes.txt"}},
        "tokenizers": {"bpe": {"train_on": ["notes"], "vocab_size": 512}, "bytes": {"kind": "bytes"}},
        "defaults": {
            "tokenizer": "bpe",
            "mixture": {"notes": 1},
            "model": {"layers": 2, "heads": 1, "context": 64},
            "schedule": {"decay": 0.5},
            "tokens": 8 * unit,
            "batch_tokens": 6400,
            "branch_points": [budget * unit // 2 for budget in budgets],
        },
        **sections,
        "runs": {f"w{width}": {"model": {"width": width}} for width in widths} | sections.get("runs", {}),
        "cooldowns": {
            f"w{width}-{budget}": {"from": f"w{width}", "at": budget * unit // 2, "tokens": budget * unit // 2}
            for width in widths
            for budget in budgets
        }
        | sections.get("cooldowns", {}),
    }


def simulate(
    root,
    values,
    diverged=(),
    extra=lambda name: {},
    sample="once upon a time",
    text_bytes=9e9,
    more_facts=lambda name: {},
    scored_earlier=(),
):
    """The summary of really planned stages, whose facts and scores are made up.

    `extra` adds scores to a model, and `more_facts` facts. An earlier revision scored the models in `scored_earlier`.
    """
    root.mkdir(parents=True, exist_ok=True)
    (root / "notes.txt").write_text("Some notes. " * 10)
    (root / "pairs.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 20)
    params = check_params(values)
    whole, stages = plan(params, Lock(Project(root, root / ".work"))), {}
    for stage, spec in whole.specs.items():
        folder, status, facts = root / "results" / stage, "done", {}
        folder.mkdir(parents=True, exist_ok=True)
        parent = stages[spec.needs["model"].stage] if "model" in spec.needs else None
        if parent and parent.status != "done":
            status, facts = "skipped", {"reason": "its parent diverged"}
        elif spec.kind == "source":
            split = {"train": {"documents": 90, "bytes": 9000}, "validation": {"documents": 10, "bytes": 1000}}
            facts = {"documents": 100, "bytes": 10000, "dropped": {"empty": 3}, **split}
        elif spec.kind == "tokenizer":
            facts = {"vocab_size": whole.vocab_sizes[spec.name]}
        elif spec.kind == "shards" and not spec.settings.get("unused"):
            facts = {"bytes": text_bytes, "tokens": text_bytes / BYTES_A_TOKEN[stage.split("/")[1]]}
        elif stage.startswith("models/"):
            status = "diverged" if spec.name in diverged else "done"
            facts = _train(folder, spec, whole.models[spec.name], status, parent) | more_facts(spec.name)
        elif spec.kind == "evaluate":
            evals = {name: _score(spec.name, parent.facts, name) for name in params.sources} | extra(spec.name)
            Scores(evals, [{"prompt": "The", "text": sample}]).write(folder)
        stages[stage] = Stage(folder, spec.essence(), status, facts)
    for name in scored_earlier:
        stages[f"evals/{name}"].spec["revision"] -= 1
    return summarise(stages, {name: section for section, name, _ in params.models()}, params.report)


def _train(folder, spec, outline, status, parent):
    flops_per_token = outline.profile.flops_per_token(outline.context)
    facts = {"parameters": outline.parameters, "flops_per_token": flops_per_token, "train_seconds": 1.5}
    facts["non_embedding_parameters"] = outline.profile.non_embedding_parameters
    if spec.kind == "sft":
        facts |= {"own_tokens": 500, "cooled": True, "seen": parent.facts["seen"] / 2}
        facts["completion_loss"] = {"before": 5.0, "after": 2.0}
    else:
        course = TrainingConfig.model_validate(spec.settings)
        last = course.curve.steps if status == "done" else course.curve.steps // 3
        with (folder / "train.jsonl").open("w") as log:
            for step in range(course.branch + 1, last + 1):
                rate, tokens = course.curve.multiplier(step - 1), step * course.batch_tokens
                loss = 2 * true_loss(outline.parameters, tokens) + 0.2 * rate + (status != "done") * step / 10
                print(json.dumps({"step": step, "tokens": tokens, "loss": loss, "lr": 0.02 * rate}), file=log)
        facts |= {"own_tokens": (last - course.branch) * course.batch_tokens, "seen": tokens}
        facts["cooled"] = course.curve.cooled and status == "done"
    reason = None if status == "done" else "the mean loss was 12"
    return facts | {"own_flops": facts["own_tokens"] * flops_per_token, "reason": reason}


def _score(model, facts, source):
    sizes = np.random.default_rng(0).integers(500, 1500, 30).astype(float)
    noise = np.random.default_rng(zlib.crc32(f"{model} {source}".encode())).normal(0, 0.004, 30)
    bits = sizes * (true_loss(facts["parameters"], facts["seen"]) + noise + np.cos(np.arange(30)) / 50)
    figures = {"bpb": bits.sum() / sizes.sum(), "stderr": standard_error(bits, sizes), "bytes": int(sizes.sum())}
    figures |= {"nats_per_token": figures["bpb"] * math.log(2) * 3, "unigram_bpb": 3.1}
    return Score(figures, np.stack([bits, sizes]))


def varied(root, text="once upon a time"):
    """A summary with something for every part of the dashboard."""
    runs = {f"{name}{seed}": {"tokenizer": name, "seed": seed} for name in ("bpe", "bytes") for seed in (1, 2, 3)}
    runs = {name: run | {"model": {"width": 48}} for name, run in runs.items()}
    runs["hot"] = {"model": {"width": 256}, "schedule": {"decay": 0}}
    runs["wild"] = {"model": {"width": 64}, "optimizer": {"lr": 9}}
    values = study(
        runs=runs,
        cooldowns={"orphan": {"from": "wild", "at": 64_000, "tokens": 64_000}},
        sft={"tuned": {"from": "w64", "pairs": "pairs.jsonl"}},
        report={"references": {text: {"parameters": "124M", "tokens": "2B", "bpb": 1.297, "note": text}}},
    )

    def extra(name):
        hits = np.random.default_rng(zlib.crc32(name.encode())).random(200) < 0.55
        quiz = {"accuracy": hits.mean(), "stderr": 0.035, "chance": 0.5, "items": 200, "accuracy_normalized": 0.52}
        quiz["examples"] = [{"prompt": text, "text": text, "answer": text}]
        news = {
            f"news.{language}": Score({"language": language, "bpb": bpb, "bits_per_document": bpb * 120, "bytes": 9e4})
            for language, bpb in (("en", 2.1), ("de", 3.4), ("zh", 5.2))
        }
        return {"quiz": Score(quiz, np.stack([hits * 1.0, np.ones(200)])), "clips": Score({"mse": 0.25}), **news}

    return simulate(root, values, ["wild"], extra, text)


def lossy(root):
    """A summary in which the lowest score on `notes` is that of a tokenizer that loses most of the text."""

    def extra(name):
        scores = {"other": Score({"bpb": 3.0, "lost_text": 0.0002})}
        return scores | ({"notes": Score({"bpb": 0.008, "lost_text": 0.94})} if name == "cheat" else {})

    return simulate(root, study((32,), runs={"cheat": {"tokenizer": "bytes", "model": {"width": 32}}}), extra=extra)


SLOPES = {"en": 0.3, "de": 0.2, "hi": 0.1, "zh": 0.1}


def mixture_params(**sections):
    """The params of a project in four languages, with no runs yet."""
    return {
        "sources": {name: {"path": "notes.txt"} for name in SLOPES},
        "tokenizers": {"bpe": {"train_on": ["en"], "vocab_size": 512}},
        "defaults": {"model": {"layers": 1, "width": 32, "heads": 2, "context": 64}, "tokens": 128_000, "recipe": None},
        **sections,
    }


def spanning_runs(count=12):
    mixtures = spanning_mixtures(len(SLOPES), count)
    return {f"mix-{n:02}": {"mixture": dict(zip(SLOPES, each, strict=True))} for n, each in enumerate(mixtures, 1)}


def mixed(root, values, slopes=lambda name: SLOPES, noise=0.001, **options):
    """A summary in which each source's score falls with the logarithm of its share, by a model's `slopes`."""

    def extra(name):
        weights = values["runs"][name]["mixture"]
        random, scores = np.random.default_rng(zlib.crc32(name.encode())), {}
        for source, slope in slopes(name).items():
            share = weights.get(source, 0) / sum(weights.values())
            bits = 2 - slope * math.log(share + 0.001) + random.normal(0, noise) + random.normal(0, 0.002, 30)
            figures = {"bpb": bits.mean(), "stderr": bits.std() / 30**0.5, "bytes": 3000}
            scores[source] = Score(figures, np.stack([100 * bits, np.full(30, 100.0)]))
        return scores

    return simulate(root, values, extra=extra, **options)
