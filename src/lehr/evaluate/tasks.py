"""Each kind of evaluation, as a score with its standard error and the level of chance."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lehr.analysis.intervals import Array, uncertainty
from lehr.analysis.scores import Score, enough_unseen
from lehr.data.corpus.leaks import batched
from lehr.data.sft.chat import Chat, listed_stops
from lehr.data.sft.messages import Message, exchange
from lehr.data.tokenizer.tokenizer import Tokenizer, lost_bytes
from lehr.evaluate.generation import Ending, greedy_answers
from lehr.evaluate.questions import Question, extracted
from lehr.evaluate.seen import CutText
from lehr.evaluate.text import Scorer, by_sequence, text_figures
from lehr.model.kernels.matmul import product
from lehr.model.language_model import Batch, LanguageModel
from lehr.params.results import Eval

_EXAMPLES_SHOWN = 3  # Generated answers that are kept to look at.

_OF_THE_MODEL = ("bpb", "nats_per_token", "perplexity", "bits_per_document", "accuracy_normalized", "stderr_normalized")


class Marks(NamedTuple):
    """What is known of a score's items before the model is run."""

    seen: NDArray[np.bool_] | None = None
    """Which passages or questions were trained on."""
    groups: Sequence[str] | None = None
    """The label of each document or question."""

    def counted(self, count: int) -> NDArray[np.bool_]:
        """Return which items the figures are of: the unseen, or all if those are too few to give the score a value."""
        return ~self.seen if self.seen is not None and enough_unseen(self.seen) else np.ones(count, bool)


_UNMARKED = Marks()


def score_of(measure: str, items: Array, marks: Marks, figures: dict[str, Any], documents: Any = None) -> Score:
    """Return a score whose main figure, `measure`, is the ratio of the unseen items' sums. `figures` are its others."""
    seen = np.zeros(items.shape[1], bool) if marks.seen is None else marks.seen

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
    if marks.seen is not None:
        overlap = float(items[1, seen].sum() / items[1].sum())
        figures |= {"seen": int(seen.sum()), "unseen": int((~seen).sum()), "overlap": overlap}
    if marks.groups is not None:
        labels, group_of_item = np.unique(marks.groups, return_inverse=True)
        if documents is not None:
            group_of_item = group_of_item[documents]
        figures["groups"] = {}
        for number, label in enumerate(labels.tolist()):
            members = group_of_item == number
            figures["groups"][label] = main_figures(members) | {"items": int((members & ~seen).sum())}
    return Score(figures, items, marks.seen, documents)


def text_score(
    scorer: Scorer,
    texts: Sequence[str],
    stride: int | None = None,
    marks: Marks = _UNMARKED,
    training_counts: NDArray[np.int64] | None = None,
) -> Score:
    """Score bits per byte. Each text is scored apart, after the boundary token, and each of its own tokens once.

    The items are the passages of `CutText`. `training_counts` has how often each token occurs in the training text.
    """
    tokenizer = scorer.tokenizer
    cut = CutText.of(texts)
    documents, passage_of_token = _encoded(tokenizer, texts, cut)
    sequences = [[tokenizer.boundary, *ids] for ids in documents]
    _, token_nats = scorer.measure(sequences, [1] * len(documents), stride, per_token=True)
    passage_bits = np.bincount(passage_of_token, token_nats.ravel(), len(cut.passages)) / math.log(2)
    passage_bytes = np.array([len(passage.encode()) for passage in cut.passages], dtype=float)

    counted = marks.counted(len(cut.passages))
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
        "stride": min(stride or scorer.context, scorer.context),
    }
    if training_counts is not None:
        figures["counts_bpb"] = bpb_of_counts(training_counts + 0.5)  # Krichevsky and Trofimov's smoothing.
    return score_of("bpb", np.stack([passage_bits, passage_bytes]), marks, figures, cut.documents)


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


def choice_score(scorer: Scorer, entry: Eval, questions: Sequence[Question], marks: Marks = _UNMARKED) -> Score:
    """Score how often the right choice is the likeliest: by its whole loss, and by its loss per character."""
    pairs = []
    for question in questions:
        pairs += question.alternatives(entry.separator)
    if entry.chat and scorer.chat:
        sequences, firsts = _replies(scorer.chat, entry, questions)
    else:
        sequences, firsts = _continuations(scorer, entry, pairs)
    rows, numbers = scorer.measure(sequences, firsts)
    nats_of_pair = by_sequence(rows, numbers[:, 0], len(pairs))

    correct = []
    correct_normalized = []
    truncated = 0
    start = 0
    for question in questions:
        stop = start + len(question.choices)
        nats = nats_of_pair[start:stop]
        characters = [len(question.continuation or choice) for choice in question.choices]
        correct.append(_picks_a_right_choice(question, nats))
        correct_normalized.append(_picks_a_right_choice(question, nats / characters))
        if any(_is_overlong(ids, scorer) for ids in sequences[start:stop]):
            truncated += 1
        start = stop

    normalized = _accuracy(correct_normalized, Marks(marks.seen)).figures
    counted = compress(questions, marks.counted(len(questions)))
    return _accuracy(
        correct,
        marks,
        accuracy_normalized=normalized["accuracy"],
        stderr_normalized=normalized["stderr"],
        chance=float(np.mean([len(_right_choices(question)) / len(question.choices) for question in counted])),
        truncated=truncated,
        **_reading(scorer, entry, [context + scored for context, scored in pairs]),
    )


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


def last_word_score(scorer: Scorer, entry: Eval, questions: Sequence[Question], marks: Marks = _UNMARKED) -> Score:
    """Score how often every token of the last word is the likeliest one, and the perplexity of the whole word."""
    pairs = [(question.prompt, question.answer) for question in questions]
    sequences, firsts = _continuations(scorer, entry, pairs)
    rows, numbers = scorer.measure(sequences, firsts, measure=nats_and_misses)
    counted = marks.counted(len(questions))
    nats_per_word = by_sequence(rows, numbers[:, 0], len(questions))[counted].mean()
    misses = by_sequence(rows, numbers[:, 1], len(questions))
    return _accuracy(
        misses == 0,
        marks,
        perplexity=math.exp(min(nats_per_word, 700)),  # A float overflows a little above e**709.
        chance=_majority_baseline([{question.answer} for question in compress(questions, counted)]),
        truncated=sum(_is_overlong(ids, scorer) for ids in sequences),
        **_reading(scorer, entry, [prompt + word for prompt, word in pairs]),
    )


def generation_score(scorer: Scorer, entry: Eval, questions: Sequence[Question], marks: Marks = _UNMARKED) -> Score:
    """Score how often the greedy answer is an exact match."""
    if entry.chat and scorer.chat:
        prompts = [scorer.chat.prompt(_turns(entry, question)) for question in questions]
        stop_ids = scorer.chat.stops()
    else:
        encoded = scorer.tokenizer.encode_all([question.prompt for question in questions])
        prompts = [_with_start(scorer, entry, ids) for ids in encoded]
        stop_ids = listed_stops(scorer.tokenizer)
    generated, truncated = greedy_answers(scorer, prompts, Ending(entry.max_tokens, stop_ids, entry.stop))

    accepted = [
        {extracted(entry, answer) for answer in (question.answer, *question.other_answers)} for question in questions
    ]
    correct = [extracted(entry, text) in answers for text, answers in zip(generated, accepted, strict=True)]
    counted = marks.counted(len(questions))
    examples = [
        {"prompt": question.prompt[-300:], "text": generated[index], "answer": extracted(entry, question.answer)}
        for index, question in list(compress(enumerate(questions), counted))[:_EXAMPLES_SHOWN]
    ]
    return _accuracy(
        correct,
        marks,
        chance=_majority_baseline(list(compress(accepted, counted))),
        truncated=truncated,
        **_reading(scorer, entry, [question.solved(entry.separator) for question in questions]),
        examples=examples,
    )


QUESTION_TASKS = {"choice": choice_score, "last_word": last_word_score, "generate": generation_score}


def _continuations(scorer: Scorer, entry: Eval, pairs: list[tuple[str, str]]) -> tuple[list[list[int]], list[int]]:
    """Return each prompt's ids followed by its continuation's, and where the continuation's start.

    Space at a prompt's end belongs to the next word. The two are tokenised together, since some tokenizers mark the
    start of a text, unless a token would then straddle them.
    """
    tokenizer = scorer.tokenizer
    prompts_alone = tokenizer.encode_all([prompt.rstrip() for prompt, _ in pairs])
    both_together = tokenizer.encode_all([prompt + continuation for prompt, continuation in pairs])
    sequences = []
    firsts = []
    for (prompt, continuation), prompt_ids, joint_ids in zip(pairs, prompts_alone, both_together, strict=True):
        continuation_ids = joint_ids[len(prompt_ids) :]
        keeps_prompt_ids = joint_ids[: len(prompt_ids)] == prompt_ids
        if not keeps_prompt_ids or not continuation_ids:
            trailing_space = prompt[len(prompt.rstrip()) :]
            continuation_ids = tokenizer.encode(trailing_space + continuation)
        context_ids = _with_start(scorer, entry, prompt_ids)
        sequences.append(context_ids + continuation_ids)
        firsts.append(len(context_ids))
    return sequences, firsts


def _turns(entry: Eval, question: Question) -> list[Message]:
    """Return a question as a conversation, in which the few-shot examples are earlier turns."""
    turns = [{"role": "system", "content": entry.system}] if entry.system else []
    for shot in question.shots:
        turns += exchange(shot.prompt, shot.answer)
    return [*turns, {"role": "user", "content": question.prompt}]


def _replies(chat: Chat, entry: Eval, questions: Sequence[Question]) -> tuple[list[list[int]], list[int]]:
    """Return `_continuations` for choices that are the start of the assistant's reply."""
    sequences = []
    firsts = []
    for question in questions:
        prompt = chat.write(_turns(entry, question), ask=True)
        for choice in question.choices:
            text = prompt + chat.spans.shielded(choice)
            ids, in_choice = chat.spans.encode(text, [len(prompt), len(text)])
            sequences.append(ids)
            firsts.append(len(ids) - sum(in_choice))
    return sequences, firsts


def start_ids(scorer: Scorer, entry: Eval) -> list[int]:
    """Return what comes before every prompt: what `boundary` says, or else what the tokenizer itself puts there."""
    if entry.boundary is None:
        return scorer.start_ids
    return [scorer.tokenizer.boundary] if entry.boundary else []


def _with_start(scorer: Scorer, entry: Eval, ids: list[int]) -> list[int]:
    """Return a prompt as the model reads it. With nothing else to predict from, that is the boundary token."""
    return [*start_ids(scorer, entry), *ids] or [scorer.tokenizer.boundary]


def _reading(scorer: Scorer, entry: Eval, texts: Sequence[str]) -> dict[str, Any]:
    """Return the figures that say how the model read a task. `texts` are its prompts with their answers."""
    lost = lost_bytes(scorer.tokenizer, texts, scorer.tokenizer.encode_all(texts))
    return {
        "context": scorer.context,
        "start_token": bool(start_ids(scorer, entry)),
        "lost_text": lost / sum(len(text.encode()) for text in texts),
    }


def _is_overlong(ids: Sequence[int], scorer: Scorer) -> bool:
    """Whether a sequence does not fit the context. Its last id is only a target, so it takes no room."""
    return len(ids) > scorer.context + 1


def nats_and_misses(model: LanguageModel, batch: Batch) -> Tensor:
    """Return [rows, 2]: each row's summed loss, and how many of its targets were not the likeliest token."""
    assert batch.labelled is not None
    # Only the positions with a target get logits. `labelled` holds their indices in the flattened batch.
    hidden = model.hidden(batch).flatten(0, 1)[batch.labelled]  # [targets, width]
    logits = product(hidden.float(), model.head_weight().float())  # [targets, vocabulary]
    if model.cap is not None:
        logits = model.cap * torch.tanh(logits / model.cap)
    targets = batch.targets.flatten()[batch.labelled]
    nats = F.cross_entropy(logits, targets, reduction="none")
    misses = (logits.argmax(1) != targets).float()
    per_target = torch.stack([nats, misses], 1)  # [targets, 2]

    rows, length = batch.targets.shape
    row_of_target = batch.labelled.cpu() // length
    totals = torch.zeros(rows, 2, dtype=torch.float64)
    return totals.index_add_(0, row_of_target, per_target.cpu().double())


def _accuracy(correct: Any, marks: Marks, **other_figures: Any) -> Score:
    """Return the score of some questions, given whether each was answered correctly."""
    hits = np.array(correct, dtype=float)
    figures = {"items": int(marks.counted(len(hits)).sum()), **other_figures}
    return score_of("accuracy", np.stack([hits, np.ones(len(hits))]), marks, figures)


def _majority_baseline(accepted: Sequence[set[Any]]) -> float:
    """Return the accuracy of always giving the commonest answer, given each question's right ones."""
    counts = Counter(chain.from_iterable(accepted))
    return max(counts.values()) / len(accepted)
