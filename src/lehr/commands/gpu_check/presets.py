"""The models that the check trains and times, as the shipped params files give them."""

from dataclasses import dataclass, replace

from lehr.commands.init import presets
from lehr.params.load import load_params
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings
from lehr.params.root import Params
from lehr.params.runtime import Runtime
from lehr.params.scaled_recipe import batch_tokens
from lehr.params.training import Run

_HUB_VOCAB_SIZES = {"openai-community/gpt2": 50_257}  # The Hub is not asked.


@dataclass(frozen=True)
class Workload:
    """What decides the speed of a run."""

    shape: Shape
    vocab_size: int
    sequences: int
    """In a step."""
    optimizer: OptimizerSettings
    runtime: Runtime
    tokens: float
    """In the whole run. `compile: auto` goes by them."""

    @property
    def flops(self) -> float:
        """Of the whole run."""
        return self.tokens * self.shape.flops_per_token(self.vocab_size)

    def with_runtime(self, **changes: object) -> "Workload":
        """The same with some runtime settings changed."""
        return replace(self, runtime=self.runtime.model_copy(update=changes))

    def shrunk(self) -> "Workload":
        """The same kinds of layer, at a size that takes no time."""
        sizes = {"layers": len(self.shape.pattern), "width": 32, "heads": 2, "feed_forward": 64, "context": 32}
        shape = Shape.model_validate(self.shape.chosen() | sizes | {"modes": 8, "chunk": 8})
        return replace(self, shape=shape, vocab_size=min(self.vocab_size, 301), sequences=4, tokens=0)


def largest_run(params: Params) -> str:
    """The name of the run with the most parameters, or of the first such."""
    runs = params.runs
    return max(runs, key=lambda name: runs[name].model.parameters(_vocab_size(params, runs[name])))


def workload(preset: str) -> Workload:
    """A preset's largest run."""
    params = load_params(presets()[preset])
    run = params.runs[largest_run(params)]
    vocab_size = _vocab_size(params, run)
    if isinstance(run.tokens, str):  # Tokens a parameter, such as 20x.
        tokens = float(run.tokens.removesuffix("x")) * run.model.parameters(vocab_size)
    else:
        tokens = run.tokens
    batch = run.batch_tokens
    if run.recipe == "scaled" and "batch_tokens" not in run.model_fields_set:
        batch = batch_tokens(round(tokens), run.model.context)
    return Workload(run.model, vocab_size, batch // run.model.context, run.optimizer, run.runtime, tokens)


def _vocab_size(params: Params, run: Run) -> int:
    tokenizer = params.tokenizers[run.tokenizer or next(iter(params.tokenizers))]
    if tokenizer.origin:
        return _HUB_VOCAB_SIZES[tokenizer.origin]
    return tokenizer.asked_size()
