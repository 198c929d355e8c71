"""Each kind of evaluation, as a score with its standard error and the level of chance."""

import math
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, compress, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lehr.analysis.intervals import Array, uncertainty
from lehr.analysis.scores import Score, enough_unseen
from lehr.data.corpus.leaks import batched
from lehr.data.sft.answers import KnownAnswers
from lehr.data.sft.chat import Chat, listed_stops
from lehr.data.sft.messages import Message, exchange
from lehr.data.tokens.tokenizer import Tokenizer, lost_bytes
from lehr.evaluate.items import Question, accepted, extracted, is_right
from lehr.evaluate.scorer import Ending, Scorer, Sequences, text_figures
from lehr.evaluate.seen import CutText
from lehr.params.results import Eval

_EXAMPLES_SHOWN = 3  # Generated answers that are kept to look at.
_ENCODED_AT_ONCE = 1000

_OF_THE_MODEL = ("bpb", "nats_per_token", "perplexity", "bits_per_document", "accuracy_normalized", "stderr_normalized")

_Encoded = tuple[list[Sequence[int]], list[int]]
"""Sequences, and where the scored ids of each start."""


class Subsets(NamedTuple):
    """What is known of a score's items before the model is run."""

    seen: NDArray[np.bool_] | None = None
    """Which passages or questions were trained on."""
    groups: Sequence[str] | None = None
    """The label of each document or question."""

    def counted(self, count: int) -> NDArray[np.bool_]:
        """Return which items the figures are of: the unseen, or all if those are too few to give the score a value."""
        return ~self.seen if self.seen is not None and enough_unseen(self.seen) else np.ones(count, bool)


_WHOLE = Subsets()


def score_of(measure: str, items: Array, subsets: Subsets, figures: dict[str, Any], documents: Any = None) -> Score:
    """Return a score whose main figure, `measure`, is the ratio of the unseen items' sums. `figures` are its others."""
    seen = np.zeros(items.shape[1], bool) if subsets.seen is None else subsets.seen

    def main_figures(among: NDArray[np.bool_]) -> dict[str, Any]:
        if not enough_unseen(seen[among]):
            return dict.fromkeys([measure, "stderr", "low", "high"])
        values, sizes = items[:, among & ~seen]
        own_documents = None if documents is None else documents[among & ~seen]
        return {measure: float(values.sum() / sizes.sum()), **uncertainty(values, sizes, own_documents)}

    main = main_figures(np.ones(len(seen), bool))
    figures = main | figures | main  # The main figures come first.
    if not enough_unseen(seen):
        figures |= {key: None for key in _OF_THE_MODEL if key in figures}
    if subsets.seen is not None:
        overlap = float(items[1, seen].sum() / items[1].sum())
        figures |= {"seen": int(seen.sum()), "unseen": int((~seen).sum()), "overlap": overlap}
    if subsets.groups is not None:
        labels, group_of_item = np.unique(subsets.groups, return_inverse=True)
        if documents is not None:
            group_of_item = group_of_item[documents]
        figures["groups"] = {}
        for number, label in enumerate(labels.tolist()):
            members = group_of_item == number
            figures["groups"][label] = main_figures(members) | {"items": int((members & ~seen).sum())}
    return Score(figures, items, subsets.seen, documents)


def text_score(
    scorer: Scorer,
    texts: Sequence[str],
    stride: int | None = None,
    subsets: Subsets = _WHOLE,
    training_counts: NDArray[np.int64] | None = None,
) -> Score:
    """Score bits per byte. Each text is scored apart, after the boundary token, and each of its own tokens once.

    The items are the passages of `CutText`. `training_counts` has how often each token occurs in the training text.
    """
    tokenizer = scorer.tokenizer
    cut = CutText.of(texts)
    documents, passage_of_token = _encoded(tokenizer, texts, cut)
    sequences = [[tokenizer.boundary, *ids] for ids in documents]
    stride = min(stride or scorer.context, scorer.context)
    token_nats = scorer.token_nats(sequences, stride)
    passage_bits = np.bincount(passage_of_token, token_nats, len(cut.passages)) / math.log(2)
    passage_bytes = np.array([len(passage.encode()) for passage in cut.passages], dtype=float)

    counted = subsets.counted(len(cut.passages))
    size = int(passage_bytes[counted].sum())
    ids = np.fromiter(chain.from_iterable(documents), int)[counted[passage_of_token]]
    figures: dict[str, Any] = text_figures(float(passage_bits[counted].sum()) * math.log(2), size, len(ids))

    def bpb_of_counts(counts: NDArray[Any]) -> float:
        return float(-np.log2(counts[ids] / counts.sum()).sum() / size)

    figures |= {
        "lost_text": lost_bytes(tokenizer, texts, documents) / float(passage_bytes.sum()),
        "chance": len(ids) * math.log2(min(tokenizer.size, scorer.model.vocab_size)) / size,
        "unigram_bpb": bpb_of_counts(np.bincount(ids)),  # Of the tokens in this very text.
        "documents": len(documents),
        "bits_per_document": figures["bpb"] * float(passage_bytes.sum()) / len(documents),
        "context": scorer.context,
        "stride": stride,
    }
    if training_counts is not None:
        figures["counts_bpb"] = bpb_of_counts(training_counts + 0.5)  # Krichevsky and Trofimov's smoothing.
    return score_of("bpb", np.stack([passage_bits, passage_bytes]), subsets, figures, cut.documents)


def _encoded(tokenizer: Tokenizer, texts: Sequence[str], cut: CutText) -> tuple[list[list[int]], NDArray[np.int64]]:
    """Return each text's ids, and for all those ids in order, the passage in which each ends."""
    passage_ends = np.cumsum([len(passage) for passage in cut.passages])
    documents = []
    token_ends = []
    start = 0
    for batch in batched(texts):
        for text, encoding in zip(batch, tokenizer.backend.encode_batch(batch, add_special_tokens=False), strict=True):
            documents.append(encoding.ids)
            token_ends.append(start + np.array([max(1, end) for _, end in encoding.offsets], dtype=int))
            start += len(text)
    return documents, np.searchsorted(passage_ends, np.concatenate(token_ends))


def choice_score(scorer: Scorer, entry: Eval, questions: Sequence[Question], subsets: Subsets = _WHOLE) -> Score:
    """Score how often the right choice is the likeliest: by its whole loss, and by its loss per character."""

    def encoded(some: Sequence[Question]) -> _Encoded:
        if entry.chat and scorer.chat:
            return _replies(scorer.chat, entry, some)
        return _continuations(scorer, entry, _alternatives(entry, (each.in_raw_text(entry.separator) for each in some)))

    questions, shots = _with_shots_that_fit(questions, lambda some: encoded(some)[0], scorer.room())
    sequences, firsts = encoded(questions)
    (nats,) = scorer.measure(sequences, firsts)

    correct = []
    correct_normalized = []
    truncated = 0
    starts = accumulate((len(question.choices) for question in questions), initial=0)
    for question, (start, stop) in zip(questions, pairwise(starts), strict=True):
        characters = [len(question.continuation or choice) for choice in question.choices]
        correct.append(_picks_a_right_choice(question, nats[start:stop]))
        correct_normalized.append(_picks_a_right_choice(question, nats[start:stop] / characters))
        truncated += any(map(scorer.is_overlong, sequences[start:stop]))

    normalized = _accuracy(correct_normalized, Subsets(subsets.seen)).figures
    counted = compress(questions, subsets.counted(len(questions)))
    return _accuracy(
        correct,
        subsets,
        accuracy_normalized=normalized["accuracy"],
        stderr_normalized=normalized["stderr"],
        chance=float(np.mean([len(_right_choices(question)) / len(question.choices) for question in counted])),
        truncated=truncated,
        **shots,
        **_reading(scorer, entry, (context + scored for context, scored in _alternatives(entry, questions))),
    )


def _alternatives(entry: Eval, questions: Iterable[Question]) -> Iterator[tuple[str, str]]:
    return (pair for question in questions for pair in question.alternatives(entry.separator))


def _right_choices(question: Question) -> set[int]:
    also_right = [question.choices.index(answer) for answer in question.other_answers]
    return {question.right, *also_right}


def _picks_a_right_choice(question: Question, losses: NDArray[np.float64]) -> bool:
    """Whether a right choice has the lowest loss, and no wrong one ties with it.

    Where the right choice always comes first, as in BLiMP, a model that tells none apart would otherwise be perfect.
    """
    right = _right_choices(question)
    best = int(losses.argmin())
    if best not in right:
        return False
    right_texts = {question.choices[place] for place in right}
    wrong_losses = [loss for loss, choice in zip(losses, question.choices, strict=True) if choice not in right_texts]
    return all(losses[best] < loss for loss in wrong_losses)


def last_word_score(scorer: Scorer, entry: Eval, questions: Sequence[Question], subsets: Subsets = _WHOLE) -> Score:
    """Score how often every token of the last word is the likeliest one, and the perplexity of the whole word."""
    pairs = [(question.prompt, question.answer) for question in questions]
    sequences, firsts = _continuations(scorer, entry, pairs)
    nats, misses = scorer.measure(sequences, firsts, misses=True)
    counted = subsets.counted(len(questions))
    return _accuracy(
        misses == 0,
        subsets,
        perplexity=math.exp(min(nats[counted].mean(), 700)),  # A float overflows a little above e**709.
        chance=_majority_baseline([{question.answer} for question in compress(questions, counted)]),
        truncated=sum(map(scorer.is_overlong, sequences)),
        **_reading(scorer, entry, [prompt + word for prompt, word in pairs]),
    )


def generation_score(scorer: Scorer, entry: Eval, questions: Sequence[Question], subsets: Subsets = _WHOLE) -> Score:
    """Score how often the greedy answer matches."""
    chat = scorer.chat if entry.chat else None

    def prompts(some: Sequence[Question]) -> list[list[int]]:
        if chat:
            return [chat.prompt(_turns(entry, question), direct=not entry.reasoning) for question in some]
        texts = [question.in_raw_text(entry.separator).prompt for question in some]
        return _with_start(scorer, entry, scorer.tokenizer.encode_all(texts))

    stops = chat.stops() if chat else listed_stops(scorer.tokenizer)
    ending = Ending(entry.max_tokens, stops, entry.stop_texts(chats=bool(chat)), after_reasoning=bool(chat))
    questions, shots = _with_shots_that_fit(questions, prompts, scorer.room(entry.max_tokens))
    generated, truncated = scorer.answers(prompts(questions), ending)

    right = [set(accepted(entry, question.answers)) for question in questions]
    correct = [
        is_right(entry, text, question.answers, KnownAnswers(question.offered), "\n".join(question.offered))
        for text, question in zip(generated, questions, strict=True)
    ]
    counted = subsets.counted(len(questions))
    examples = [
        {"prompt": question.prompt[-300:], "text": generated[index], "answer": extracted(entry, question.answer)}
        for index, question in list(compress(enumerate(questions), counted))[:_EXAMPLES_SHOWN]
    ]
    return _accuracy(
        correct,
        subsets,
        chance=_majority_baseline(list(compress(right, counted))),
        truncated=truncated,
        **shots,
        match=entry.matching,
        **_reading(scorer, entry, [question.solved(entry.separator) for question in questions]),
        examples=examples,
    )


QUESTION_TASKS = {"choice": choice_score, "last_word": last_word_score, "generate": generation_score}


def _with_shots_that_fit(
    questions: Sequence[Question], encode: Callable[[Sequence[Question]], Sequences], room: int
) -> tuple[list[Question], dict[str, int]]:
    """Drop each question's first shots until its sequences fit into `room`, and return the figure that counts those.

    A cut would leave half of a shot, and would take the start token and the system message first.
    """

    def fitted(question: Question) -> Question:
        def without(count: int) -> Question:
            return replace(question, shots=question.shots[count:])

        def fits(dropped: int) -> bool:
            return max(map(len, encode([without(dropped)]))) <= room

        if not question.shots or fits(0):
            return question
        return without(bisect_left(range(len(question.shots)), True, lo=1, key=fits))

    kept = list(map(fitted, questions))
    fewer = sum(after is not before for before, after in zip(questions, kept, strict=True))
    return kept, {"fewer_shots": fewer} if fewer else {}


def _continuations(scorer: Scorer, entry: Eval, pairs: Iterable[tuple[str, str]]) -> _Encoded:
    """Return each prompt's ids followed by its continuation's, and where the continuation's start.

    Space at a prompt's end belongs to the next word. The two are tokenised together, since some tokenizers mark the
    start of a text, unless a token would then straddle them.
    """
    tokenizer, remaining = scorer.tokenizer, iter(pairs)
    sequences: list[Sequence[int]] = []
    firsts = []
    while some := list(islice(remaining, _ENCODED_AT_ONCE)):
        prompts_alone = tokenizer.encode_all([prompt.rstrip() for prompt, _ in some])
        both_together = tokenizer.encode_all([prompt + continuation for prompt, continuation in some])
        encoded = zip(prompts_alone, both_together, _with_start(scorer, entry, prompts_alone), strict=True)
        for (prompt, continuation), (prompt_ids, joint_ids, context) in zip(some, encoded, strict=True):
            continuation_ids = joint_ids[len(prompt_ids) :]
            keeps_prompt_ids = joint_ids[: len(prompt_ids)] == prompt_ids
            if not keeps_prompt_ids or not continuation_ids:
                trailing_space = prompt[len(prompt.rstrip()) :]
                continuation_ids = tokenizer.encode(trailing_space + continuation)
            sequences.append(array("i", context + continuation_ids))  # A list takes ten times the memory.
            firsts.append(len(context))
    return sequences, firsts


def _with_start(scorer: Scorer, entry: Eval, prompts: list[list[int]]) -> list[list[int]]:
    """Return prompts as the model reads them. With nothing else to predict from, that is the boundary token."""
    start_ids = scorer.start_ids(entry.boundary)
    return [start_ids + ids or [scorer.tokenizer.boundary] for ids in prompts]


def _turns(entry: Eval, question: Question) -> list[Message]:
    """Return a question as a conversation, in which the few-shot examples are earlier turns."""
    turns = [{"role": "system", "content": entry.system}] if entry.system else []
    for shot in question.shots:
        turns += exchange(shot.prompt, shot.answer)
    return [*turns, {"role": "user", "content": question.prompt}]


def _replies(chat: Chat, entry: Eval, questions: Sequence[Question]) -> _Encoded:
    """Return `_continuations` for choices that are the start of the assistant's reply."""
    sequences: list[Sequence[int]] = []
    firsts = []
    for question in questions:
        prompt = chat.write(_turns(entry, question), ask=True, direct=True)
        for choice in question.choices:
            text = prompt + chat.spans.shielded(choice)
            ids, in_choice = chat.spans.encode(text, [len(prompt), len(text)])
            sequences.append(array("i", ids))
            firsts.append(len(ids) - sum(in_choice))
    return sequences, firsts


def _reading(scorer: Scorer, entry: Eval, texts: Iterable[str]) -> dict[str, Any]:
    """Return the figures that say how the model read a task. `texts` are its prompts with their answers."""
    start_token = bool(scorer.start_ids(entry.boundary))
    return {"context": scorer.context, "start_token": start_token, "lost_text": scorer.lost_share(texts)}


def _accuracy(correct: Any, subsets: Subsets, **other_figures: Any) -> Score:
    """Return the score of some questions, given whether each was answered correctly."""
    hits = np.array(correct, dtype=float)
    figures = {"items": int(subsets.counted(len(hits)).sum()), **other_figures}
    return score_of("accuracy", np.stack([hits, np.ones(len(hits))]), subsets, figures)


def _majority_baseline(right: Sequence[set[Any]]) -> float:
    """Return the accuracy of always giving the commonest answer, given each question's right ones."""
    counts = Counter(chain.from_iterable(right))
    return max(counts.values()) / len(right)
