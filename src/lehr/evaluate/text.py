"""Bits per byte."""

import math
from collections.abc import Iterable, Sequence

import torch

from lehr.data.tokenizer import Tokenizer
from lehr.model.base import Batch, LanguageModel
from lehr.train.ranks import Ranks

_TOKENS_A_PASS = 4096


@torch.no_grad()
def document_nats(model: LanguageModel, documents: Sequence[Sequence[int]], boundary: int, ranks: Ranks) -> list[float]:
    """Each document's summed loss. It is scored apart, after the boundary token, and each of its tokens once."""
    context = model.context
    windows = [(index, start) for index, ids in enumerate(documents) for start in range(0, len(ids), context)]
    mine, rows = ranks.share(windows), max(1, _TOKENS_A_PASS // context)
    nats = torch.zeros(len(documents), dtype=torch.float64)
    for first in range(0, len(mine), rows):
        some = mine[first : first + rows]
        targets = [documents[index][start : start + context] for index, start in some]
        inputs = [[documents[i][s - 1] if s else boundary, *t[:-1]] for (i, s), t in zip(some, targets, strict=True)]
        losses = model(Batch.padded(inputs, targets).to(ranks.device), per_token=True)
        nats.index_add_(0, torch.tensor([index for index, _ in some]), losses.double().sum(1).cpu())
    return ranks.total(nats).tolist()


def score_text(model: LanguageModel, tokenizer: Tokenizer, texts: Sequence[str], ranks: Ranks) -> dict[str, float]:
    """Summed nats over ln 2 times the texts' UTF-8 bytes, and the same loss by the token."""
    documents = tokenizer.encode_all(texts)
    nats = sum(document_nats(model, documents, tokenizer.boundary, ranks))
    size, tokens = sum(len(text.encode()) for text in texts), sum(map(len, documents))
    return {
        "bpb": nats / (math.log(2) * size),
        "nats_per_token": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),
        "bytes": size,
        "tokens": tokens,
    }


def first_texts(texts: Iterable[str], tokenizer: Tokenizer, tokens: int) -> list[str]:
    """The start of some texts, about `tokens` long: the fixed data that is scored during training."""
    chosen = []
    for text in texts:
        length = max(1, len(tokenizer.encode(text[: 16 * tokens])))
        chosen.append(text[: max(1, min(len(text), 16 * tokens) * min(tokens, length) // length)])
        tokens -= length
        if tokens <= 0:
            break
    return chosen
