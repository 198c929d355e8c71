import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from lehr.data.tokens.tokenizer import Tokenizer, lost_bytes, save_bytes_tokenizer


def lost(tokenizer, text):
    return lost_bytes(tokenizer, [text], [tokenizer.encode(text)])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 0),
        ({"decoder": None}, 0),
        ({"normalizer": normalizers.NFC()}, 0),
        ({"normalizer": normalizers.Prepend(" ")}, 0),
        ({"normalizer": normalizers.Lowercase()}, len("TÉ".encode())),
        ({"normalizer": normalizers.Replace("\n", " ")}, 2),
        ({"normalizer": normalizers.Replace("狐", "")}, 3),
    ],
)
def test_what_a_normaliser_changes_for_good_is_lost(tmp_path, changes, expected):
    save_bytes_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    for part, value in changes.items():
        setattr(tokenizer.backend, part, value)
    assert lost(tokenizer, " The cafe\u0301\n\nÉ 狐 <|endoftext|>") == expected


@pytest.mark.parametrize("unknown", [{}, {"unk_token": "<unk>"}, {"unk_token": "<unk>", "fuse_unk": True}])
def test_letters_outside_the_vocabulary_are_lost(tmp_path, unknown):
    backend = tokenizers.Tokenizer(models.BPE({"<unk>": 0, "</s>": 1, "▁": 2, "a": 3}, [], **unknown))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert [lost(Tokenizer(tmp_path), text) for text in ("a aa", " a", "a αβγ a")] == [0, 0, 6]
