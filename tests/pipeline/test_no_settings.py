"""Projects with no optional setting, on awkward text: every model beats token counts, and no leaked score is ranked."""

import math
import random
from collections import Counter

import pytest
from helpers import Sandbox
from tokenizers import Tokenizer

from lehr.data.corpus.parts import documents

PARAMS = {
    "runtime": {"threads": 1},
    "sources": {"text": {"path": "data/text"}},
    "tokenizers": {"bpe": {"train_on": ["text"]}},
    "runs": {"a": {}},
}
LEAK_WORDS = 13


class Language:
    """Made-up words of Zipf's frequencies, each with a few usual followers. Long passages never recur by chance."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
        self.words = ["".join(self.random.choices(syllables, k=self.random.randint(1, 3))) for _ in range(400)]
        self.followers = {word: [self.any_word() for _ in range(3)] for word in self.words}

    def any_word(self):
        return self.random.choices(self.words, [1 / rank for rank in range(1, len(self.words) + 1)])[0]

    def sentence(self):
        words = [self.any_word()]
        for _ in range(self.random.randint(5, 12)):
            is_usual = self.random.random() < 0.6
            words.append(self.random.choice(self.followers[words[-1]]) if is_usual else self.any_word())
        return " ".join(words).capitalize() + "."

    def document(self, paragraphs):
        return "\n\n".join(" ".join(self.sentence() for _ in range(5)) for _ in range(paragraphs))

    def near_copy(self, text):
        return " ".join(self.any_word() if self.random.random() < 0.01 else word for word in text.split(" "))


def little(language):
    return [language.document(4) for _ in range(5)]


def repeated(language):
    return [language.document(3) for _ in range(6)] * 4


def duplicated(language):
    originals = [language.document(2) for _ in range(12)]
    return [language.near_copy(text) for text in originals for _ in range(3)]


def one_file(language):
    return [language.document(36)]


def bits_per_byte_of_counts(tokenizer, training, held_out):
    counts = Counter(token for text in training for token in tokenizer.encode(text).ids)
    total = counts.total() + tokenizer.get_vocab_size()
    bits = sum(-math.log2((counts[token] + 1) / total) for text in held_out for token in tokenizer.encode(text).ids)
    return bits / sum(len(text.encode()) for text in held_out)


def passages(texts):
    all_words = [text.split() for text in texts]
    return {tuple(words[at : at + LEAK_WORDS]) for words in all_words for at in range(len(words) - LEAK_WORDS + 1)}


@pytest.mark.parametrize("write", [little, repeated, duplicated, one_file])
def test_the_model_beats_token_counts_on_text_that_it_never_saw(tmp_path, write):
    sandbox = Sandbox(tmp_path / "project", PARAMS)
    (sandbox.root / "data/text").mkdir()
    for number, text in enumerate(write(Language(seed=0))):
        (sandbox.root / f"data/text/{number}.txt").write_text(text)
    sandbox.build()

    training, held_out = (list(documents(sandbox.results / "sources/text", side)) for side in ("train", "validation"))
    assert passages(held_out) and not passages(held_out) & passages(training)
    summary = sandbox.read("summary.json")
    tokenizer = Tokenizer.from_file(str(sandbox.results / "tokenizers/bpe/tokenizer.json"))
    assert summary["best"]["model"] == "a"
    assert summary["models"]["a"]["bpb"] < 0.95 * bits_per_byte_of_counts(tokenizer, training, held_out)
