"""From records to token ids with the loss marked."""

import json

import pytest
from chat_helpers import labelled
from helpers import write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tuning_helpers import save_tokenizer

from lehr.data.io.files import list_files
from lehr.data.sft.chat import Chat
from lehr.data.sft.chat_templates import CHATML, HEADINGS
from lehr.data.sft.examples import Example, ExampleEncoder
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.errors import LehrError
from lehr.params.methods import Sft

TURNS = [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "See you")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
ONE_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n⟦{}<|im_end|>⟧"
TWO_TURNS = ONE_TURN.format("Hi", "Hello") + "\n" + ONE_TURN.format("Bye", "See you")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def encode(tokenizer, tmp_path):
    def run(rows, name="pairs.jsonl", **settings):
        (tmp_path / name).write_text(rows) if isinstance(rows, str) else write_jsonl(tmp_path / name, rows)
        encoder = ExampleEncoder(Sft(origin="base", pairs=name, **{"bad_rows": "skip"} | settings), tokenizer, 100)
        return list(encoder.examples(list_files(name, tmp_path))), encoder.reader

    return run


def test_labels_cover_just_the_completion_and_the_prompt_has_its_ids_at_inference(encode, tokenizer):
    assert tokenizer.encode("The fox")[:2] != tokenizer.encode("The ")  # Together, the space would join the word.
    (example,), _ = encode([{"prompt": "The ", "completion": "fox"}])
    assert example.ids[~example.loss].tolist() == tokenizer.encode("The ")
    assert example.ids[example.loss].tolist() == [*tokenizer.encode("fox"), tokenizer.stop]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Answer: ", "completion": "hi"}, {}, "Answer: ⟦hi<|endoftext|>⟧"),
        ({"prompt": "a", "completion": "b"}, {"bos": True}, "<|endoftext|>a⟦b<|endoftext|>⟧"),
        ({"text": "b"}, {"prompt": "", "completion": "{text}"}, "<|endoftext|>⟦b<|endoftext|>⟧"),
        ({"q": "{a}", "a": 0}, {"prompt": "Q: {q}", "completion": " {a}"}, "Q: {a}⟦ 0<|endoftext|>⟧"),
        ({"prompt": "a", "completion": "b"}, {"chat": True}, ONE_TURN.format("a", "b")),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, {}, ONE_TURN.format("Add\n\n1 2", "3")),
        ({"instruction": "Add", "input": "", "output": "3"}, {}, ONE_TURN.format("Add", "3")),
        ({"messages": MESSAGES}, {}, TWO_TURNS),
        ({"messages": [*MESSAGES, MESSAGES[0]]}, {}, TWO_TURNS),
        ({"log": json.dumps(MESSAGES)}, {"messages": "log"}, TWO_TURNS),
        ({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, {}, TWO_TURNS),
        ({"messages": MESSAGES}, {"system": "Be kind"}, f"<|im_start|>system\nBe kind<|im_end|>\n{TWO_TURNS}"),
        ({"conversations": [{"from": "human" if r == "user" else "gpt", "value": c} for r, c in TURNS]}, {}, TWO_TURNS),
    ],
)
def test_shapes(encode, tokenizer, row, settings, expected):
    (example,), _ = encode([row], **settings)
    assert example.marked(tokenizer) == expected


def test_what_gives_no_example_is_counted_and_its_first_line_is_named(encode):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "a " * 200, "completion": "b"}, {"prompt": "a"}]
    rows += [{"prompt": "a", "completion": blank} for blank in (" ", None)] + [
        {"prompt": "x" * 10**5, "completion": "b"}
    ]
    rows += [{"messages": [{"role": "robot", "content": "a"}]}, {"messages": "hello"}, {"messages": [7]}, 7]
    rows += [{"messages": MESSAGES[:1]}, {"prompt": "a", "completion": "\ud800"}]
    examples, reader = encode("\n".join(map(json.dumps, rows)) + "\n{broken\n")
    assert len(examples) == 1
    assert reader.dropped == {"overlong": 2, "empty": 3, "malformed": 7}
    assert "line 3: it has no field 'completion'" in reader.first["malformed"]
    with pytest.raises(LehrError, match="line 3"):
        encode(rows, bad_rows="stop")


def test_a_table_gives_the_examples_of_json_lines(encode, tokenizer):
    examples, _ = encode('\ufeffPrompt;Completion\r\n"a;\nb";c\r\n', "pairs.csv")
    assert [each.marked(tokenizer) for each in examples] == ["a;\nb⟦c<|endoftext|>⟧"]


THINKING = (  # Like Qwen3's: only the last reply has a place for thoughts, so earlier turns are rewritten.
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% if loop.last and m.role == 'assistant' %}<think/>{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:<think/>{% endif %}"
)
TAGGED = (
    "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %}"
    "{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "with_loss"),
    [
        (CHATML, "Hello<|im_end|>See you<|im_end|>"),
        (THINKING, "Hello<|im_end|>See you<|im_end|>"),
        (HEADINGS, "Hello<|endoftext|>See you<|endoftext|>"),
        (TAGGED, " Hello<|endoftext|> See you<|endoftext|>"),
    ],
    ids=["chatml", "thinking", "headings", "tagged"],
)
def test_both_replies_and_their_end_markers_are_labelled(tokenizer, template, with_loss):
    from transformers import AutoTokenizer

    chat = Chat(tokenizer, template)
    example = Example.of(*labelled(chat, MESSAGES))
    assert tokenizer.decode(example.ids[example.loss].tolist()) == with_loss
    theirs = AutoTokenizer.from_pretrained(tokenizer.folder).apply_chat_template(
        MESSAGES[:3], chat_template=template, add_generation_prompt=True, return_dict=False
    )
    assert chat.prompt(MESSAGES[:3]) == theirs == example.ids[: len(theirs)].tolist()


@given(st.lists(st.sampled_from(["<|im_end|>", "<|endoftext|>", "\U0010fffd", "\n", " ", "fox", "é", "<"]), min_size=1))
def test_a_special_token_in_a_message_is_text(tokenizer, pieces):
    text, chat = "".join(pieces), Chat(tokenizer, CHATML)
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    example = Example.of(*labelled(chat, messages))
    assert example.marked(tokenizer) == ONE_TURN.format(text, text)
    assert sum(token in chat.spans.special.values() for token in example.ids) == 4
    assert example.ids[~example.loss].tolist() == chat.prompt(messages[:1])


def test_templates_that_cannot_work_are_named(encode):
    with pytest.raises(LehrError, match="could not learn to stop"):
        encode([{"messages": MESSAGES}], chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    with pytest.raises(LehrError, match="not valid Jinja"):
        encode([{"messages": MESSAGES}], chat_template="{% for %}")
    picky = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHATML
    _, reader = encode([{"messages": MESSAGES}], chat_template=picky, system="Be kind")
    assert "no system role" in reader.first["malformed"]


@pytest.mark.hub
def test_a_published_template_gives_the_ids_of_transformers(tmp_path):
    from transformers import AutoTokenizer

    from lehr.data.sft.chat import own_template

    theirs = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    example = Example.of(*labelled(Chat(tokenizer, own_template(tokenizer)), MESSAGES))
    assert example.ids.tolist() == theirs.apply_chat_template(MESSAGES, return_dict=False)[:-1]
    assert example.marked(tokenizer).endswith(TWO_TURNS)
