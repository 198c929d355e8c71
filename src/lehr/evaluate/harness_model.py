"""Any of lehr's models, as lm-evaluation-harness wants one. It reads text as the `hf` back end does."""

from collections import defaultdict
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from lehr.data.sft.chat import listed_stops
from lehr.data.sft.span_tokenizer import SpanTokenizer
from lehr.errors import LehrError
from lehr.evaluate.scorer import Scorer
from lehr.inference.generate import Ending
from lehr.params.results import Eval


class HarnessModel(TemplateLM):
    """Answers the harness's requests. Every rank runs the whole harness, and the scorer shares out the work."""

    def __init__(self, scorer: Scorer, entry: Eval) -> None:
        super().__init__()
        self.scorer = scorer
        self.chat = scorer.chat if entry.chat else None
        self.spans = SpanTokenizer(scorer.tokenizer)
        self.start_ids = scorer.start_ids(entry.boundary)
        self.truncated = 0
        """The requests so far that did not fit the context, and so lost their start."""

    @property
    def eot_token_id(self) -> int:
        """The token that ends a text."""
        return self.scorer.tokenizer.stop

    @property
    def prefix_token_id(self) -> int:
        """The token from which a text without context is predicted."""
        return self.scorer.tokenizer.boundary

    @property
    def tokenizer_name(self) -> str:
        """The harness would name a cache by this."""
        return "lehr"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        """Return a text's ids, after the start token if the tokenizer adds one and the text lacks it."""
        ids, _ = self.spans.encode(string, [])
        if add_special_tokens is False or ids[: len(self.start_ids)] == self.start_ids:
            return ids
        return self.start_ids + ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Return a conversation's text. Without the prompt for a reply, the last message is a reply's start."""
        if self.chat is None:
            raise LehrError("the model has no chat template")
        if add_generation_prompt:
            return self.chat.template.render(chat_history, ask=True)
        return self.chat.template.render(chat_history[:-1], ask=True) + chat_history[-1]["content"]

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **options: Any
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether all of its tokens were the likeliest."""
        contexts = [context or [self.prefix_token_id] for _, context, _ in requests]
        sequences = [context + request[2] for context, request in zip(contexts, requests, strict=True)]
        self.truncated += sum(map(self.scorer.is_overlong, sequences))
        nats, misses = self.scorer.measure(sequences, [len(context) for context in contexts], misses=True)
        return list(zip((-nats).tolist(), (misses == 0).tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Return each whole text's log-probability, from windows that do not overlap."""
        sequences = [[self.prefix_token_id, *self.tok_encode(request.args[0])] for request in requests]
        # The harness fills its last window with context from the one before.
        (nats,) = self.scorer.measure(sequences, [1] * len(sequences), fill_last=True)
        return (-nats).tolist()

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Return each prompt's greedy answer."""
        stop_ids = tuple(self.chat.stops() if self.chat else listed_stops(self.scorer.tokenizer))
        by_ending = defaultdict(list)
        for index, request in enumerate(requests):
            options = normalize_gen_kwargs(request.args[1])
            if options["do_sample"]:
                raise LehrError(f"the task {request.task_name} samples its answers, and lehr gives greedy ones only.")
            by_ending[Ending(options["max_gen_toks"], stop_ids, tuple(filter(None, options["until"])))].append(index)
        answers: dict[int, str] = {}
        for ending, indices in by_ending.items():
            prompts = [self.tok_encode(requests[index].args[0]) or [self.prefix_token_id] for index in indices]
            texts, truncated = self.scorer.answers(prompts, ending)
            answers.update(zip(indices, texts, strict=True))
            self.truncated += truncated
        return [answers[index] for index in range(len(requests))]
