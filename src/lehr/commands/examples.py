"""A fine-tune's examples as training will see them, before it runs."""

from collections.abc import Iterator
from pathlib import Path

from lehr.console import printable
from lehr.data.io.files import list_files
from lehr.data.sft.examples import Example
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.errors import LehrError, nearest
from lehr.params.load import load_params
from lehr.params.methods import METHODS, method_of
from lehr.pipeline.plan import synthetic_specs
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project


def describe_examples(
    project: Project, name: str, count: int, tokens: bool = False, dropped: bool = False
) -> Iterator[str]:
    """Yield the first examples with their loss marked, then the totals and what is dropped.

    `tokens` lists an example's tokens in place of its text. `dropped` names every record that is dropped or has a note.
    """
    fine_tunes = load_params(project.root / "params.yaml").fine_tunes()
    if name not in fine_tunes:
        raise LehrError(f"params.yaml has no {' or '.join(METHODS)} entry '{name}'. {nearest(name, fine_tunes)}")
    method = method_of(fine_tunes[name])
    # What stops training must not stop the listing, by which the user finds all such records.
    plan = make_plan(project, {method.name: {name: {"bad_rows": "skip", "max_dropped": 1}}})
    spec = plan.specs[f"models/{name}"]
    model_info = plan.models[name]
    settings = method.settings.model_validate(spec.settings)
    folder = tokenizer_folder(project, settings.origin, model_info.tokenizer)
    if folder is None:
        target = f"results/{_maker(model_info.tokenizer)}/manifest.json"
        raise LehrError(f"the tokenizer is not built. Run `snakemake --cores all {target}`.")
    tokenizer = Tokenizer(folder)
    encoder = method.encoder_class()(settings, tokenizer, settings.max_length or model_info.max_context)
    path = synthetic_specs.readable(plan, settings.pairs)
    if path is None:
        raise LehrError(f"{settings.pairs} is not written yet. Run `snakemake --cores all --until synthetic`.")
    revision = spec.files.get(f"{spec.kind}.{name}.{settings.pairs_key}", {}).get("revision")
    files = list_files(path, project.home, revision)

    marked = "with loss"
    if settings.samples_a_prompt:
        marked = "in brackets"
        yield "The model learns from its own replies, which go where the brackets are. The file's answers stand in.\n"
    named: list[str] = []
    if dropped:
        encoder.reader.listener = named.append
    lengths = []
    labelled = 0
    number = 0
    for number, item in enumerate(encoder.examples(files), 1):
        for side, example in zip(encoder.SIDES, item.sides, strict=True):
            lengths.append(len(example.ids))
            labelled += example.loss.sum()
            if number <= count:
                place = f"{example.where}, {side}" if side else example.where
                heading = f"{place}: {lengths[-1]:,} tokens, {example.loss.sum():,} {marked}"
                body = _token_table(example, tokenizer) if tokens else example.marked(tokenizer)
                yield printable(f"{heading}\n{body}\n")
    yield from named
    longest = max(lengths, default=0)
    yield f"{number:,} examples, {sum(lengths):,} tokens, {labelled:,} {marked}. The longest has {longest:,}."
    yield from encoder.reader.report()


def _token_table(example: Example, tokenizer: Tokenizer) -> str:
    """Return a line for each token: its id, and its entry in the vocabulary, in brackets if it carries loss."""
    lines = []
    for token, carries_loss in zip(example.ids.tolist(), example.loss.tolist(), strict=True):
        entry = str(tokenizer.backend.id_to_token(token)).replace("\n", "\\n")
        lines.append(f"{token:>7}  ⟦{entry}⟧" if carries_loss else f"{token:>7}   {entry}")
    return "\n".join(lines)


def tokenizer_folder(project: Project, origin: str, tokenizer: str) -> Path | None:
    """Find the tokenizer in the model to be tuned or, if that is not built yet, in the stage that first makes it."""
    for stage in (f"models/{origin}", _maker(tokenizer)):
        folder = project.folder(stage)
        if (folder / "tokenizer.json").exists():
            return folder
    return None


def _maker(tokenizer: str) -> str:
    if tokenizer.endswith(".model"):  # It comes with a downloaded model.
        return f"models/{tokenizer.removesuffix('.model')}"
    return f"tokenizers/{tokenizer}"
