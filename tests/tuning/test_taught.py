"""What a conversation says is what is taught, under any template and tokenizer."""

import json
import re

import pytest
from chat_helpers import TEMPLATES, bytes_tokenizer, call, labelled, read_examples, reply, sentencepiece_tokenizer, user
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from lehr.data.sft.chat import Chat, default_template
from lehr.data.sft.chat_templates import CHATML, HEADINGS
from lehr.data.sft.examples import Example
from lehr.data.sft.labels import label
from lehr.data.sft.messages import Unusable, read_messages, read_tools

ALL_TEMPLATES = TEMPLATES | {"chatml": CHATML, "headings": HEADINGS}
A_CALL = reply(None, tool_calls=[call("count", {"what": "egg"})])
RESULT = {"role": "tool", "content": "6"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return bytes_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def chats(tokenizer):
    return {name: Chat(tokenizer, source) for name, source in ALL_TEMPLATES.items()}


def taught(chat, messages):
    """Return the runs of text that carry loss, for each sequence."""
    sequences = label(chat, read_messages(messages)).sequences
    return [re.findall("⟦(.*?)⟧", Example.of(*each).marked(chat.tokenizer), re.DOTALL) for each in sequences]


# Words that templates write themselves, their special tokens, and characters that get escaped or trimmed.
NOISE = [
    "assistant:",
    "user",
    "<|im_end|>",
    "<|done|>",
    "<t",
    '"',
    "\\",
    "'",
    "\n",
    " ",
    "é",
    "🦊",
    "~^~",
    "\U0010fffd",
]


class Drawn:
    """A random conversation, each of whose parts has a word that occurs nowhere else."""

    def __init__(self, draw):
        self.draw = draw
        self.taught, self.context, self.optional = [], [], []
        self.messages = []
        self.most_calls = 0
        if draw(st.booleans()):
            role = draw(st.sampled_from(["system", "developer"]))
            self.messages.append({"role": role, "content": self.text(self.context)})
        exchanges = draw(st.integers(1, 3))
        for exchange in range(exchanges):
            self.messages.append(user(self.text(self.context)))
            calls = draw(st.sampled_from([0, 0, 0, 1, 2]))
            if calls:
                self.add_reply(calls, draw(st.booleans()))
                self.messages += [{"role": "tool", "content": self.text(self.context)} for _ in range(calls)]
            self.add_reply(0, exchange == exchanges - 1 or draw(st.booleans()))
        self.tools = [{"name": self.word(self.context)}] if self.most_calls and draw(st.booleans()) else None

    def word(self, into):
        into.append(f"W{len(self.taught) + len(self.context) + len(self.optional)}W")
        return into[-1]

    def text(self, into):
        before, after = (self.draw(st.lists(st.sampled_from(NOISE), max_size=2)) for _ in range(2))
        return "".join([*before, self.word(into), *after])

    def add_reply(self, calls, is_taught):
        draw = self.draw
        words = self.taught if is_taught else self.context
        message = reply(self.text(words) if not calls or draw(st.booleans()) else None, weight=int(is_taught))
        place = draw(st.sampled_from([None, None, "reasoning_content", "thinking", "inline"]))
        if place:
            reasoning = self.text(self.taught if is_taught else self.optional)
            if place == "inline":
                message["content"] = f"<think>{reasoning}</think>{message['content'] or ''}"
            else:
                message[place] = reasoning
        spell = draw(st.sampled_from([dict, json.dumps]))
        message["tool_calls"] = [
            call(self.word(words), spell({self.word(words): self.text(words)})) for _ in range(calls)
        ]
        self.most_calls = max(self.most_calls, calls)
        self.messages.append(message)


MOST_CALLS = {"no calls": 0, "parts": 0, "cuts reasoning": 0, "blocks": 1}


@settings(max_examples=300)
@given(st.data(), st.sampled_from(list(ALL_TEMPLATES)))
def test_each_part_of_a_reply_carries_loss_once_and_nothing_else_does(chats, data, name):
    chat, drawn = chats[name], Drawn(data.draw)
    messages, tools = read_messages(drawn.messages), read_tools(drawn.tools)
    if drawn.most_calls > MOST_CALLS.get(name, 2):
        with pytest.raises(Unusable, match="leaves out"):
            label(chat, messages, tools)
        return

    examples = [Example.of(*each) for each in label(chat, messages, tools).sequences]
    with_loss = " ".join(chat.tokenizer.decode(each.ids[each.loss].tolist()) for each in examples)
    assert sorted(re.findall(r"W\d+W", with_loss)) == sorted(drawn.taught)
    whole = chat.tokenizer.decode(examples[-1].ids.tolist())
    assert all(word in whole for word in drawn.context)

    # Each reply is one run of tokens, from its heading to an end marker, and only the template wrote special tokens.
    replies = [message for message in drawn.messages if message.get("weight")]
    last_tokens = [token for each in examples for token in each.ids[each.loss & ~_next(each.loss)].tolist()]
    assert len(last_tokens) == len(replies) and set(last_tokens) <= set(chat.spans.special.values())
    before_runs = re.findall("(.{1,30})⟦", " ".join(each.marked(chat.tokenizer) for each in examples), re.DOTALL)
    assert all(re.search(r"(?i)assistant:(<think>)?\n?$|assistant\n$", before) for before in before_runs)
    if name != "blocks":
        assert sum(
            int(token in chat.spans.special.values()) for each in examples for token in each.ids[each.loss]
        ) == len(replies)


def _next(mask):
    following = mask.copy()
    following[:-1], following[-1] = mask[1:], False
    return following


def test_a_reply_of_several_blocks_is_taught_to_its_last_end_marker(chats):
    messages = [user("Eggs?"), A_CALL, RESULT, reply("Six."), user("Half?"), reply("Three.", reasoning="6 / 2")]
    assert taught(chats["blocks"], messages) == [
        [
            '{"name": "count", "arguments": {"what": "egg"}}<|ask|>',
            "Six.<|pause|>",
            "(aside)6 / 2<|pause|><|im_start|>assistant:Three.<|done|>",
        ]
    ]


def test_generation_stops_where_a_taught_call_ends(tokenizer, tmp_path):
    def stops(*messages):
        rows = [{"messages": messages}]
        _, encoder = read_examples(tokenizer, tmp_path / "rows.jsonl", rows, chat_template=TEMPLATES["blocks"])
        return tokenizer.decode(encoder.stops())

    assert stops(user("Eggs?"), reply("Six.")) == "<|endoftext|><|done|>"
    assert stops(user("Eggs?"), A_CALL, RESULT, reply("Six.")) == "<|endoftext|><|done|><|ask|>"


def test_a_heading_that_the_text_keeps_in_part_cuts_no_tag(chats):
    (runs,) = taught(chats["thinks"], [user("Eggs?"), A_CALL, RESULT, user("Well?"), reply("Six.")])
    assert runs[0].startswith("<tool_call>{") and runs[1] == "</think>Six.<|im_end|>"


@pytest.mark.parametrize("name", ["thinks", "cuts reasoning"])
def test_a_reply_whose_reasoning_would_be_dropped_gets_a_sequence_of_its_own(chats, name):
    chat = chats[name]
    messages = [user("a"), reply("b", reasoning="first"), user("c"), reply("d", reasoning="second")]
    sequences = label(chat, read_messages(messages)).sequences
    for (ids, loss), count, word in zip(sequences, (1, 3), ("first", "second"), strict=True):
        assert ids[: loss.index(True)] == chat.prompt(read_messages(messages[:count]))
        assert chat.tokenizer.decode(ids[loss.index(True) :]).startswith(word)


@pytest.mark.parametrize("name", ["calls", "arguments as text"])
@pytest.mark.parametrize("arguments", [{"n": 2, "on": True}, '{"n":2,"on":true}'], ids=["object", "text"])
def test_arguments_are_json_and_encoded_once(chats, name, arguments):
    messages = [user("Go"), reply(None, tool_calls=[call("ring", arguments)])]
    assert taught(chats[name], messages) == [['ring({"n": 2, "on": true})<|im_end|>']]


def test_a_developer_is_the_system_where_the_template_knows_no_other(chats):
    chat = chats["no calls"]
    rest = [user("a"), reply("b")]
    developer, system = ({"role": role, "content": "Shout."} for role in ("developer", "system"))
    assert labelled(chat, [developer, *rest]) == labelled(chat, [system, *rest])
    assert "system:Shout." in chat.tokenizer.decode(chat.prompt([developer, rest[0]]))


def turns(body):
    return TEMPLATES["no calls"].replace("{{ m.content | trim }}", body)


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        # The lost words are all in the template's own text, where a search would find them.
        (turns("{{ m.content if m.role != 'system' }}"), [{"role": "system", "content": "user"}], r"1 \(system\)"),
        (turns("{{ m.content if 'im' not in m.content }}"), [user("a"), reply("im")], r"message 2 \(assistant\)"),
        (turns("{{ m.content[:30] }}"), [user("a"), reply("long " * 10)], "text of message 2"),
        (
            turns("{{ m.content | replace('cat', 'dog') }}"),
            [user("a"), reply("a cat")],
            "changes the text of message 2",
        ),
        (turns("{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"), [user("a"), A_CALL], "tool call"),
        (turns("{{ m.content }}{{ messages[0].content if loop.index == 2 }}"), [user("a"), reply("b")], "inside the"),
    ],
)
def test_what_a_template_loses_or_adds_is_found(tokenizer, template, messages, cause):
    with pytest.raises(Unusable, match=cause) as caught:
        label(Chat(tokenizer, template), read_messages([*messages, user("Hi"), reply("Hello")]))
    assert caught.value.kind == "unteachable"


def test_tools_must_be_shown_by_the_template_or_the_system_message(chats):
    messages = read_messages([user("Please count"), reply("Six.")])
    tools = read_tools([{"name": "count"}])
    with pytest.raises(Unusable, match="definition of the tool 'count'"):
        label(chats["no calls"], messages, tools)
    assert label(chats["no calls"], [{"role": "system", "content": "You have count()."}, *messages], tools).sequences


def test_a_template_that_acts_on_what_a_message_says(tokenizer):
    chat = Chat(
        tokenizer, turns("{{ '(quiet) ' if m.content.endswith('/hush') }}{{ m.content.removesuffix('/hush') }}")
    )
    example = Example.of(*labelled(chat, [user("a /hush"), reply("b"), user("c /hush"), reply("d")]))
    turn = "<|im_start|>user:(quiet) {} <|im_end|><|im_start|>assistant:⟦{}<|im_end|>⟧"
    assert example.marked(tokenizer) == turn.format("a", "b") + turn.format("c", "d")


def test_the_models_own_stop_token_ends_a_reply_of_several_blocks(tokenizer):
    chat = Chat(tokenizer, TEMPLATES["no calls"].replace("<|im_end|>", "<|pause|>{{ eos_token }}"))
    assert taught(chat, [user("a"), reply("b")] * 2) == [["b<|pause|><|endoftext|>"] * 2]
    assert chat.stops() == [tokenizer.stop]


def test_a_template_gets_a_fixed_date(tokenizer):
    chat = Chat(tokenizer, "{{ strftime_now('%d %b %Y, %H:%M') }}")
    assert chat.template.render([]) == "26 Jul 2024, 00:00"


@pytest.mark.parametrize("style", ["legacy", "first", "always"])
@pytest.mark.parametrize(
    ("prompt", "completion", "tokens"),
    [("Tree:", " oak", ["▁oak"]), ("Tree: ", "oak", ["o", "a", "k"]), ("", "oak", ["▁oak"])],
)
def test_sentencepiece_adds_no_space_to_a_completion(tmp_path, style, prompt, completion, tokens):
    tokenizer = sentencepiece_tokenizer(tmp_path, style)
    (example,), encoder = read_examples(
        tokenizer, tmp_path / "rows.jsonl", [{"prompt": prompt, "completion": completion}]
    )
    assert list(map(tokenizer.backend.id_to_token, example.ids[example.loss].tolist())) == [*tokens, "</s>"]
    assert not encoder.reader.report()


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("style", ["legacy", "first"])
def test_a_conversation_that_is_tokenised_in_pieces_has_the_prompts_of_inference(tmp_path, style, strips):
    chat = Chat(sentencepiece_tokenizer(tmp_path, style, strips=strips), HEADINGS.replace(":\\n", ": "))
    messages = [user("Tree?"), reply("elm"), user("Another?"), reply("oak")]  # `▁oak` would lie across the edge.
    ids, loss = labelled(chat, messages)
    assert ids[:-4] == chat.prompt(messages[:3])
    assert list(map(chat.tokenizer.backend.id_to_token, ids[-4:])) == ["o", "a", "k", "</s>"] and all(loss[-4:])


def test_an_example_shows_a_space_that_its_tokens_have(tmp_path):
    tokenizer = sentencepiece_tokenizer(tmp_path)
    ids = [tokenizer.backend.token_to_id(token) for token in ("▁", "a", "▁", "▁oak")]
    assert Example.of(ids, [False, False, True, True]).marked(tokenizer) == "a⟦  oak⟧"


@pytest.mark.parametrize("chat", [False, True])
def test_what_a_tokenizer_loses_is_counted_and_named(tmp_path, chat):
    tokenizer = sentencepiece_tokenizer(tmp_path, byte_fallback=False)
    rows = [{"prompt": a, "completion": b} for a, b in [("a", "b"), ("a", "a café here"), ("é", "b")]]
    examples, encoder = read_examples(tokenizer, tmp_path / "rows.jsonl", rows, chat=chat)
    dropped, noted = encoder.reader.report()
    assert len(examples) == 2 and re.search("unteachable: 1.*line 2: the tokenizer cannot write 'café'", dropped)
    assert re.search("characters of the prompt: 1.*line 3", noted)


def test_a_tokenizer_that_only_changes_case_keeps_its_rows(tmp_path):
    tokenizer = bytes_tokenizer(tmp_path)
    tokenizer.backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    rows = [{"prompt": "a", "completion": completion} for completion in ("cafe\u0301", "Oak")]
    examples, encoder = read_examples(tokenizer, tmp_path / "rows.jsonl", rows)
    (noted,) = encoder.reader.report()
    assert len(examples) == 2 and re.search("the case .*: 1. .*line 2", noted)


@pytest.mark.parametrize(
    ("kind", "settings", "start"),
    [
        ("sentencepiece", {}, "<s> ### User"),
        ("sentencepiece", {"bos": True}, "<s> ### User"),
        ("sentencepiece", {"chat_template": HEADINGS}, "### User"),
        ("sentencepiece", {"chat_template": HEADINGS, "bos": True}, "<s> ### User"),
        ("sentencepiece", {"chat_template": "{{ bos_token }}" + HEADINGS, "bos": True}, "<s> ### User"),
        ("bytes", {}, "<|im_start|>user"),
        ("bytes", {"bos": True}, "<|endoftext|><|im_start|>user"),
    ],
)
def test_the_start_token_is_written_once_and_by_the_saved_template(tmp_path, kind, settings, start):
    from transformers import AutoTokenizer

    tokenizer = (bytes_tokenizer if kind == "bytes" else sentencepiece_tokenizer)(tmp_path)
    rows = [{"messages": [user("a"), reply("b")]}]
    (example,), encoder = read_examples(tokenizer, tmp_path / "rows.jsonl", rows, **settings)
    assert example.marked(tokenizer).startswith(start)
    encoder.chat.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    prompt = theirs.apply_chat_template([user("a")], add_generation_prompt=True, return_dict=False)
    assert example.ids[~example.loss].tolist() == prompt


def test_the_default_template_writes_tools_as_transformers_does(tokenizer):
    from transformers import AutoTokenizer

    messages = read_messages([user("Eggs?"), A_CALL, RESULT, reply("Six.")])
    tools = read_tools([{"name": "count", "description": "<é>"}])
    template = default_template(tokenizer)
    ids, _ = labelled(Chat(tokenizer, template), messages, tools)
    theirs = AutoTokenizer.from_pretrained(tokenizer.folder)
    assert ids == theirs.apply_chat_template(messages, tools, chat_template=template, return_dict=False)[:-1]
    written = re.search("<tool_call>(.*)</tool_call>", tokenizer.decode(ids), re.DOTALL)[1]
    assert json.loads(written) == {"name": "count", "arguments": {"what": "egg"}}
