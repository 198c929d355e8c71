"""Have a teacher write questions and answers about a source's passages."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any

from lehr.console import Progress, counted, say
from lehr.data.corpus.parts import documents
from lehr.data.sft.chat import Chat, own_template
from lehr.data.sft.messages import Message, Unusable
from lehr.data.synthetic.examples import DROPPED, Examples, Request
from lehr.data.synthetic.passages import Corpus, passages_of
from lehr.data.synthetic.prompts import MAX_TOKENS, pairs_in
from lehr.data.synthetic.server import Reply, Server
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.disk import digest
from lehr.errors import LehrError, about
from lehr.inference.generate import Completion, Sampler, complete
from lehr.model.devices import DTYPES
from lehr.model.language_model import LanguageModel
from lehr.model.load_model import load_model
from lehr.params.synthetic import Synthetic
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared.inputs import files
from lehr.train.precision import precision_of_stored

_TOP_P = 0.95
_AT_ONCE = 32  # The requests in a batch of a project's model. A kill loses at most so many.

Writer = Callable[[Sequence[Request]], Iterator[tuple[Request, Reply]]]
"""It yields the replies as they are finished, in any order."""


def run(context: Context) -> dict[str, Any]:
    """Write the pairs, the test questions, and what was dropped."""
    settings, key = Synthetic.model_validate(context.settings), f"synthetic.{context.spec.name}"
    source = context.need("source").folder
    texts = chain(documents(source, "train"), documents(source, "validation"))
    examples = Examples(Corpus(passage for text in texts for passage in passages_of(text)), settings)
    own = {
        name: files(context, f"{key}.{name}", path) for name in ("pairs", "test") if (path := getattr(settings, name))
    }
    with about(key):
        if "test" in own:
            examples.read_test(own["test"])
        if "pairs" in own:
            examples.read_pairs(own["pairs"], set_aside="test" not in own)
        else:
            writer = _served(settings) if settings.is_served else _of_project(context, settings)
            teacher = partial(_cached_replies, context, settings, writer)
            if "test" not in own:
                examples.write_test(teacher)
            examples.write_pairs(teacher)
        if not examples.pairs:
            first = json.dumps(examples.dropped[0], ensure_ascii=False)[:400] if examples.dropped else ""
            raise LehrError(f"no pair is left. Try a stronger teacher. {first}" if first else "`pairs` has no records.")
    facts = examples.save(context.out)
    return facts | {"message": _message(context.spec.id, settings, facts)}


def _cached_replies(context: Context, settings: Synthetic, writer: Writer, requests: Sequence[Request]) -> list[Reply]:
    """Return the reply to each request. Each is saved as it comes, so none is paid for twice."""
    teacher = [settings.teacher, settings.model] if settings.is_served else [context.digest("model"), settings.quantize]
    file = context.project.work / "cache" / f"replies-{digest([teacher, settings.temperature])}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    names = {request: digest([request.messages, request.seed]) for request in requests}
    replies = {}
    with file.open("a+", encoding="ascii", buffering=1) as saved:
        saved.seek(0)
        for line in saved:
            with suppress(ValueError):  # A kill has torn it.
                name, *reply = json.loads(line)
                if pairs_in(*reply):  # A server that gave none may have been mended since.
                    replies[name] = Reply(*reply)
        missing = [request for request, name in names.items() if name not in replies]
        if missing:
            say(f"{context.spec.id}: {counted(len(missing), 'request')} to the teacher")
        progress = Progress(context.spec.id, len(missing))
        for done, (request, answer) in enumerate(writer(missing) if missing else (), 1):
            replies[names[request]] = answer
            saved.write("\n" + json.dumps([names[request], *answer]))
            progress.update(done)
    return [replies[names[request]] for request in requests]


def _served(settings: Synthetic) -> Writer:
    server = Server(settings)
    sampling = {"temperature": settings.temperature, "top_p": _TOP_P, "max_tokens": MAX_TOKENS}

    def ask(request: Request) -> tuple[Request, Reply]:
        return request, server.ask(request.messages, seed=request.seed, **sampling)

    def write(requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        yield ask(requests[0])  # One request is enough to find a wrong address, key or model.
        pool = ThreadPoolExecutor(settings.parallel)
        try:
            yield from (each.result() for each in as_completed(pool.submit(ask, each) for each in requests[1:]))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    return write


def _of_project(context: Context, settings: Synthetic) -> Writer:
    folder = context.need("model").folder
    tokenizer = Tokenizer(folder)
    template = own_template(tokenizer)
    if template is None:
        raise LehrError(f"the teacher {settings.teacher} has no chat template. Name a model that chats.")
    chat, sampler = Chat(tokenizer, template), Sampler(settings.temperature, _TOP_P)

    def prompt(messages: list[Message]) -> list[int]:
        with suppress(Unusable):
            return chat.prompt(messages, direct=True)
        system, first, *rest = messages  # Its template has no system role, as Gemma 2's.
        return chat.prompt([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest], direct=True)

    @cache
    def model() -> LanguageModel:
        """It is not loaded at all if every reply is saved."""
        device = context.ranks.device
        precision = precision_of_stored(context.runtime.precision, device, folder)
        return load_model(folder, DTYPES[precision], settings.quantize).to(device).eval()

    def write(requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        for start in range(0, len(requests), _AT_ONCE):
            batch = requests[start : start + _AT_ONCE]
            written = [Completion(prompt(each.messages), MAX_TOKENS, each.seed) for each in batch]
            complete(model(), written, chat.stops(), sampler)
            for request, completion in zip(batch, written, strict=True):
                yield request, Reply(tokenizer.decode(completion.ids), completion.stop is not None)

    return write


def _message(stage: str, settings: Synthetic, facts: dict[str, Any]) -> str:
    origin = f"from {settings.pairs}" if settings.pairs else f"on {counted(facts['passages'], 'passage')}"
    pairs, questions = counted(facts["pairs"], "pair"), counted(facts["test_questions"], "test question")
    lines = [f"{stage}: {pairs} {origin}, and {questions}."]
    if facts["dropped"]:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in facts["dropped"].items())
        lines.append(f"  left out, as results/{stage}/{DROPPED} shows: {reasons}")
    if facts["untaught_passages"]:
        untaught = counted(facts["untaught_passages"], "passage")
        lines.append(f"  {untaught} got no pair. Raise `rounds`, or try a stronger teacher.")
    if settings.pairs and not settings.test:
        lines.append("  Only a fact with three wordings can spare one for the test. For a fuller test, give `test`.")
    return "\n".join(lines)
