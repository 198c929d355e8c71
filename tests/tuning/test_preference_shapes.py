"""Preference records, in each shape that TRL, LLaMA-Factory and OpenAI read."""

import pandas as pd
import pytest
from chat_helpers import reply, user
from helpers import write_jsonl

from lehr.data.io.files import list_files
from lehr.data.sft.preferences import PreferenceEncoder
from lehr.data.tokens.tokenizer import Tokenizer, save_bytes_tokenizer
from lehr.params.methods import Dpo

SYSTEM = {"role": "system", "content": "Be brief."}
EARLIER = [user("Hi"), reply("Hello")]
ASKED = [SYSTEM, *EARLIER, user("Sky?")]
CONTEXT = {"system": "Be brief.", "history": [["Hi", "Hello"]]}
TEXTS = {"chosen": "Blue.", "rejected": "Green."}
REPLIES = {"chosen": [reply("Blue.")], "rejected": [reply("Green.")]}
WHOLE = {"chosen": [*ASKED, reply("Blue.")], "rejected": [*ASKED, reply("Green.")]}
SHARE_GPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}, {"from": "human", "value": "Sky?"}]
CONVERSATIONS = {
    "TRL": ({"prompt": ASKED} | REPLIES, {}),
    "TRL, with the prompt in both": (WHOLE, {}),
    "UltraFeedback": ({"prompt": "Sky?", "messages": WHOLE["chosen"]} | WHOLE, {}),
    "a system message in the prompt alone": ({"prompt": ASKED} | {k: v[1:] for k, v in WHOLE.items()}, {}),
    "messages that end with the better reply": ({"messages": WHOLE["chosen"]} | TEXTS, {}),
    "messages, then text": ({"prompt": ASKED} | TEXTS, {}),
    "text as a chat": ({"prompt": "Sky?"} | CONTEXT | TEXTS, {"chat": True}),
    "Orca": ({"question": "Sky?"} | CONTEXT | TEXTS, {"chat": True}),
    "Alpaca": ({"instruction": "Sky?", "input": ""} | CONTEXT | TEXTS, {}),
    "Alpaca, with a list": ({"instruction": "Sky?", "output": ["Blue.", "Green."]} | CONTEXT, {}),
    "ShareGPT": (
        {"conversations": SHARE_GPT, "system": "Be brief."}
        | {side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
        {},
    ),
    "OpenAI": (
        {"input": {"messages": ASKED}, "preferred_output": REPLIES["chosen"]}
        | {"non_preferred_output": REPLIES["rejected"]},
        {},
    ),
    "templates": (
        {"q": "Sky", "good": "Blue", "bad": "Green"} | CONTEXT,
        {"prompt": "{q}?", "chosen": "{good}.", "rejected": "{bad}.", "chat": True},
    ),
}


def encoded(folder, rows, name="pairs.jsonl", **settings):
    save_bytes_tokenizer(folder)
    if name.endswith(".jsonl"):
        write_jsonl(folder / name, rows)
    elif name.endswith(".csv"):
        pd.DataFrame(rows).to_csv(folder / name, index=False)
    else:
        pd.DataFrame(rows).to_parquet(folder / name)
    encoder = PreferenceEncoder(Dpo(origin="base", pairs=name, bad_rows="skip", **settings), Tokenizer(folder), 200)
    return encoder, list(encoder.examples(list_files(name, folder)))


def marked(encoder, pair):
    return [side.marked(encoder.tokenizer) for side in pair.sides]


@pytest.mark.parametrize(
    ("shape", "name"),
    [(shape, "pairs.jsonl") for shape in CONVERSATIONS]
    + [(shape, name) for shape in ("TRL", "UltraFeedback", "ShareGPT") for name in ("pairs.csv", "pairs.parquet")],
)
def test_every_shape_of_a_conversation_gives_the_same_pair(tmp_path, shape, name):
    row, settings = CONVERSATIONS[shape]
    encoder, (pair,) = encoded(tmp_path, [row], name, **settings)
    prompt = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in ASKED)
    assert marked(encoder, pair) == [f"{prompt}<|im_start|>assistant\n⟦{text}<|im_end|>\n⟧" for text in TEXTS.values()]
    assert pair.chosen.question == "Sky?"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " bright.", "rejected": " brown."},
        {"chosen": "The sky is bright.", "rejected": "The sky is brown."},
        {"prompt": "The sky is", "chosen": "The sky is bright.", "rejected": "The sky is brown."},
    ],
)
def test_raw_text_is_cut_between_words(tmp_path, row):
    encoder, (pair,) = encoded(tmp_path, [row])
    assert marked(encoder, pair) == ["The sky is⟦ bright.<|endoftext|>⟧", "The sky is⟦ brown.<|endoftext|>⟧"]


@pytest.mark.parametrize(("chat", "end"), [(False, "<|endoftext|>"), (True, "<|im_end|>\n")])
def test_an_empty_reply_is_one_that_stops_at_once(tmp_path, chat, end):
    encoder, (pair,) = encoded(tmp_path, [{"prompt": "Sky?", "chosen": "Blue.", "rejected": ""}], chat=chat)
    assert marked(encoder, pair)[1].endswith(f"⟦{end}⟧")


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "tied: 1"),
        ({"chosen": WHOLE["chosen"], "rejected": WHOLE["chosen"]}, "tied: 1"),
        ({"prompt": "a", "chosen": "b", "rejected": "c" * 300}, "overlong: 1"),
        ({"prompt": "a", "completion": "b"}, "not chosen and rejected"),
        ({"query": "a"} | TEXTS, "it has no prompt"),
        ({"query": "Sky?", "chosen": "It is blue.", "rejected": "It is green."}, "it has no prompt"),
        ({"prompt": None} | TEXTS, "it has no prompt"),
        ({"prompt": "a", "chosen": None, "rejected": "c"}, "'chosen' is null"),
        ({"prompt": EARLIER} | REPLIES, "ends with a reply"),
        (REPLIES, "it has no prompt"),
        ({"prompt": "a", "chosen": ["b"], "rejected": "c"}, "'chosen' is neither text nor messages"),
        ({"chosen": [user("a"), reply("b")], "rejected": [user("c"), reply("b")]}, "differ before the assistant's"),
        ({"chosen": [user("a"), reply("b")], "rejected": [user("a")]}, "one of its two sides has no reply"),
        ({"prompt": "a", "chosen": "\ud800", "rejected": "c"}, "surrogate"),
    ],
)
def test_a_record_that_gives_no_pair_is_named_with_its_cause(tmp_path, row, complaint):
    encoder, pairs = encoded(tmp_path, [{"prompt": "Sky?"} | TEXTS, row])
    (sentence,) = encoder.reader.report()
    assert len(pairs) == 1 and complaint in sentence and "line 2" in sentence


@pytest.mark.parametrize("prompt_in_both", [False, True])
def test_the_pairs_of_one_prompt_are_held_out_together(tmp_path, prompt_in_both):
    rows = []
    for number in range(40):
        prompt = f"Human: What is {number}?\n\nAssistant:"
        for chosen, rejected in ((" I think it is even.", " I think it is odd."), (" A number.", " No idea.")):
            if prompt_in_both:
                rows.append({"chosen": prompt + chosen, "rejected": prompt + rejected})
            else:
                rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    encoder, _ = encoded(tmp_path, rows, validation=0.3)
    sets = encoder.sets(list_files("pairs.jsonl", tmp_path), [])
    training, validation = ({pair.chosen.question.split("?")[0] for pair in side} for side in sets)
    assert len(validation) == 12
    assert validation and not training & validation
