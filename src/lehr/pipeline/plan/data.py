"""The stages that prepare data."""

from lehr.pipeline.plan.draft import Plan, require
from lehr.pipeline.spec import Need, Spec


def add_sources(plan: Plan) -> None:
    """A stage for each source."""
    for name, source in plan.params.sources.items():
        pin = plan.lock.pin(key := f"sources.{name}.path", source.path)
        size = {"bytes": pin["bytes"]}
        plan.add(Spec(f"sources/{name}", "source", 1, source.chosen(), files={key: pin}, estimate=size))


def add_tokenizers(plan: Plan) -> None:
    """A gate and a stage for each tokenizer."""
    for name, tokenizer in plan.params.tokenizers.items():
        for source in tokenizer.train_on:
            require(f"tokenizers.{name}.train_on", source, "source", plan.params.sources)
        sources = {source: Need(f"sources/{source}") for source in tokenizer.train_on}
        gate = plan.gate(f"tokenizers/{name}", "tokenizer_gate", sources)
        plan.add(Spec(f"tokenizers/{name}", "tokenizer", 1, tokenizer.chosen(), {"gate": gate}))
        plan.vocab_sizes[name] = tokenizer.asked_size()


def add_mixture(plan: Plan, model: str, tokenizer: str, sources: list[str]) -> Need:
    """The shards of a model's mixture, and the gate that records them."""
    origin = f"models/{tokenizer.removesuffix('.model')}" if "." in tokenizer else f"tokenizers/{tokenizer}"
    needs = {"tokenizer": Need(origin)}
    for source in sorted(sources):
        both = {"tokenizer": Need(origin), "source": Need(f"sources/{source}")}
        needs[f"shards:{source}"] = plan.add(Spec(f"shards/{tokenizer}/{source}", "shards", 1, needs=both))
        needs |= validation_needs(plan, source)
    return plan.gate(f"models/{model}", "mixture_gate", needs)


def add_unused_shards(plan: Plan) -> None:
    """DVC has a stage for every tokenizer and source. Those that no mixture reads do nothing."""
    for tokenizer in (*plan.params.tokenizers, *(f"{name}.model" for name in plan.params.pretrained)):
        for source in plan.params.sources:
            if (stage := f"shards/{tokenizer}/{source}") not in plan.specs:
                plan.add(Spec(stage, "shards", 1, {"unused": True}))


def validation_needs(plan: Plan, source: str) -> dict[str, Need]:
    """What a stage needs in order to call `validation_texts` on a source."""
    return {f"source:{source}": Need(f"sources/{source}")}


def estimated_tokens(plan: Plan, tokenizer: str, source: str) -> float | None:
    """About how many training tokens a source has, if that can be told."""
    size = plan.specs[f"sources/{source}"].estimate.get("bytes")
    return size and size / (1 if (plan.vocab_sizes.get(tokenizer) or 4096) < 512 else 3.5)
