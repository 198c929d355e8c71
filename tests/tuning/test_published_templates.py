"""What is taught under the chat templates that TRL ships. Only its files are read, so it needs no dependencies."""

import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from chat_helpers import bytes_tokenizer, call, labelled, reply, user

from lehr.data.sft.chat import Chat
from lehr.data.sft.chat_templates import TEMPLATE_DATE
from lehr.data.sft.examples import Example
from lehr.data.sft.labels import label
from lehr.data.sft.messages import Unusable, read_messages

TRL = find_spec("trl")
FILES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
pytestmark = pytest.mark.skipif(not FILES, reason="needs the files of trl")

# What looks like a special token. The models' own tokenizers are not at hand.
SPECIAL = re.compile(r'<[|｜][\w▁"]+[|｜]>|<\|\w+>|<\w+\|>|</s>|</assistant>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]')
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "C0C", "description": "A tool", "parameters": PARAMETERS}}]
RESULT = {"role": "tool", "content": "C2C", "tool_call_id": "call12345", "name": "tool"}
# Words like T1T must carry loss, and words like C1C must be context.
CONVERSATIONS = {
    "plain": [user("C1C"), reply("T1T", tool_calls=[]), user("C2C"), reply("T2T")],
    "weight": [user("C1C"), reply("C2C", weight=0), user("C3C"), reply("T1T")],
    "reasoning": [user("C1C"), reply("T1T", reasoning_content="T2T"), user("C2C"), reply("T3T", thinking="T4T")],
    "inline reasoning": [
        user("C1C"),
        reply("<think>\nT1T\n</think>\n\nT2T"),
        user("C2C"),
        reply("<think>T3T</think>T4T"),
    ],
    "developer": [{"role": "developer", "content": "C1C"}, user("C2C"), reply("T1T")],
    "tools": [
        user("C1C"),
        reply(None, tool_calls=[call("T1T", '{"T2T": "T3T"}')]),
        RESULT,
        reply("T4T"),
        user("C3C"),
        reply("T5T"),
    ],
}
TAKE_ALL = ("gptoss", "llama3_1", "qwen2_5", "qwen3", "qwen3_thinking_2507")


def chat_for(file, folder):
    source = file.read_text(encoding="utf-8")
    tokenizer = bytes_tokenizer(folder, sorted({"<|endoftext|>", *SPECIAL.findall(source)}))
    chat = Chat(tokenizer, source)
    if not chat.ends:
        assert file.stem.startswith("glm")  # There, a reply ends only with the next turn's heading.
        pytest.skip("it closes a reply with no token, which lehr refuses")
    return chat


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_conversation_is_taught_whole_or_refused(file, tmp_path):
    chat = chat_for(file, tmp_path)
    for name, messages in CONVERSATIONS.items():
        tools = TOOLS if name == "tools" else None
        try:
            sequences = label(chat, read_messages(messages), tools).sequences
        except Unusable:
            assert name in ("developer", "tools") and file.stem not in TAKE_ALL, name
            continue
        texts = [Example.of(*each).marked(chat.tokenizer) for each in sequences]
        runs = re.findall("⟦(.*?)⟧", "".join(texts), re.DOTALL)
        with_loss = "".join(runs)
        assert set(re.findall(r"[TC]\d[TC]", with_loss)) == set(re.findall(r"T\dT", str(messages))), name
        assert all(word in texts[-1] for word in re.findall(r"C\dC", str([messages, tools]))), name
        assert all(chat.spans.marker.split(run)[-1] == "" for run in runs), name
        assert '\\"' not in with_loss and not re.search(r"<\w*⟦", "".join(texts)), name


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_text_is_that_of_transformers(file, tmp_path, monkeypatch):
    from transformers.utils import chat_template_utils

    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TEMPLATE_DATE))
    chat = chat_for(file, tmp_path)
    messages = read_messages(CONVERSATIONS["plain"])
    ids, loss = labelled(chat, messages)
    if chat.template.wants_parts:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    (theirs,), (spans,) = chat_template_utils.render_jinja_template(
        [messages], chat_template=chat.source, return_assistant_tokens_mask=True, **tokens
    )
    assert theirs.startswith(chat.tokenizer.decode(ids))
    # Where a template tags its replies for training, nothing but white space outside those tags carries loss.
    if spans:
        runs = re.findall("⟦(.*?)⟧", Example.of(ids, loss).marked(chat.tokenizer), re.DOTALL)
        tagged = "".join(theirs[start:end] for start, end in spans)
        # A prompt may open the reasoning. The model must then close it, though some templates do not tag that.
        assert len(runs) == 2 and all(run.removeprefix("</think>").strip() in tagged for run in runs)
