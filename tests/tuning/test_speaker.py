"""Generation, from Python and from the command line."""

import pytest
from chat_helpers import call, labelled, reply, user
from tuning_helpers import save_tokenizer, tiny_native
from typer.testing import CliRunner

import lehr
from lehr.cli import app
from lehr.data.sft.chat import Chat
from lehr.data.sft.chat_templates import CHATML
from lehr.errors import LehrError
from lehr.inference import speaker


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(folder := tmp_path / "results/models/tiny")
    tiny_native().save(folder)
    return folder


def test_a_stream_never_cuts_a_character(folder, monkeypatch):
    model, text = lehr.load(folder), "é 🦊 हिन्दी"
    monkeypatch.setattr(speaker, "generate", lambda *arguments: iter(model.tokenizer.encode(text)))
    pieces = list(model.stream("日本語"))
    assert "".join(pieces) == text and len(pieces) > 5


def test_a_long_chat_keeps_the_system_message_and_the_newest_turns(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text(CHATML)
    model, prompts = lehr.load("tiny"), []
    monkeypatch.setattr(speaker, "generate", lambda _, ids, *rest: prompts.append(ids) or ())
    turns = [{"role": ("user", "assistant")[index % 2], "content": f"turn {index}"} for index in range(41)]
    model.chat([{"role": "system", "content": "Be kind"}, *turns])
    text = model.tokenizer.decode(prompts[0])
    assert len(prompts[0]) <= 96 and "Be kind<|im_end|>\n<|im_start|>user" in text and "turn 40" in text


def test_a_prompt_with_tools_has_the_ids_that_were_taught(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text(CHATML)
    model, prompts = lehr.load("tiny"), []
    monkeypatch.setattr(speaker, "generate", lambda _, ids, *rest: prompts.append(ids) or ())
    turns = [user("a"), reply(None, tool_calls=[call("f", '{"n":1}')]), {"role": "tool", "content": "b"}]
    model.chat(turns, tools=[{"name": "f"}])
    ids, _ = labelled(Chat(model.tokenizer, CHATML), [*turns, reply("c")], [{"name": "f"}])
    assert prompts == [ids[:-2]]


def test_the_commands_print_what_the_library_returns(folder):
    sampling = {"max_tokens": 12, "temperature": 0.8, "top_p": 0.95}
    model, run = lehr.load("tiny"), CliRunner().invoke
    texts = [model.generate("The fox", seed=seed, **sampling) for seed in (0, 1)]
    assert texts[0] != texts[1]
    assert run(app, ["generate", "tiny", "The fox", "--max-tokens", "12", "--seed", "1"]).stdout == f"{texts[1]}\n"
    (folder / "chat_template.jinja").write_text(CHATML)
    model, messages = lehr.load("tiny"), [{"role": "user", "content": "Hi"}]
    messages += [{"role": "assistant", "content": model.chat("Hi", max_tokens=5)}, {"role": "user", "content": "Bye"}]
    replies = [messages[1]["content"], model.chat(messages, max_tokens=5), messages[1]["content"], ""]
    result = run(app, ["chat", "tiny", "--max-tokens", "5", "--temperature", "0"], input="Hi\nBye\n/clear\nHi\n")
    assert result.stdout_bytes.decode() == "\n".join(replies)


def test_wrong_names_and_settings_are_explained(folder):
    with pytest.raises(LehrError, match="Did you mean 'tiny'"):
        lehr.load("tinny")
    with pytest.raises(LehrError, match="device 'gpu'"):
        lehr.load("tiny", "gpu")
    with pytest.raises(LehrError, match="top_p above 0"):
        lehr.load("tiny").generate("The", top_p=0)


@pytest.mark.parametrize("prompt", [["a", "b"], ("a", "b"), ["a"], None, b"a", 3])
def test_a_prompt_that_is_not_one_string_is_refused(folder, prompt):
    with pytest.raises(LehrError, match="the prompt must be one string"):
        lehr.load("tiny").generate(prompt)
