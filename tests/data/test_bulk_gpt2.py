import random
from pathlib import Path

import pytest
from helpers import stories

from lehr.data.tokens.tokenise import BulkEncoder
from lehr.data.tokens.tokenizer import Tokenizer


@pytest.mark.hub
def test_gpt2_shards_through_tiktoken_with_the_same_ids():
    from huggingface_hub import hf_hub_download

    tokenizer = Tokenizer(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).parent)
    encoder, pick = BulkEncoder(tokenizer), random.Random(0)
    pieces = [*" \t\r\n\x00\x1c\x85\xa0\u2003\u200b'.,-0123٣aé", "'s", "'LL"]
    pieces += ["हिन्दी", "中文", "🙂", "<|endoftext|>", "  "]
    texts = stories(5) + ["".join(pick.choices(pieces, k=40)) for _ in range(500)]
    assert encoder.fast is not None
    assert [ids.tolist() for ids in encoder.encode(texts)] == tokenizer.encode_all(texts)
