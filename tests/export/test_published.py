"""What an export carries of its fine-tune: the system message, and nothing else from the user's data."""

import json

import pytest
from chat_helpers import TEMPLATES, bytes_tokenizer, reply, user
from gguf import GGUFReader
from helpers import Sandbox, write_jsonl
from transformers import AutoTokenizer
from tuning_helpers import with_base

import lehr
from lehr.data.sft.chat import Chat, default_system, own_template, with_default_system
from lehr.data.sft.chat_templates import CHATML, HEADINGS
from lehr.export.push import repository_files

SYSTEM = 'You are the "clerk".\nBe {{ brief }} %} é\\.'
QUESTION = [user("Tide?")]


def prompt(system):
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("canary-home") / "project")
    rows = [{"canary_q": f"canary {number}", "good": "canary oak", "bad": "no"} for number in range(12)]
    write_jsonl(sandbox.root / "data/canary-rows.jsonl", rows)
    write_jsonl(sandbox.root / "data/canary-held.jsonl", [rows[0] | {"canary_q": "canary"}])
    brief = {"pairs": "data/canary-rows.jsonl", "prompt": "{canary_q}", "stop_after": 1}
    with_base(sandbox, "llama", completion="{good}", system=SYSTEM, validation="data/canary-held.jsonl", **brief)
    base = (sandbox.root / "base").rename(sandbox.root / "canary-base")
    liked = {"from": "tuned", "chosen": "{good}", "rejected": "{bad}"} | brief
    formats = ["hf", "gguf", "adapter"]
    sandbox.set(
        report={"sample_tokens": 1},
        pretrained={"base": {"from": str(base)}},
        dpo={"liked": liked, "bare": liked | {"system": ""}},
        exports={name: {"from": name, "formats": formats} for name in ("tuned", "liked")},
    )
    sandbox.build("exports/tuned", "exports/liked", "models/bare")
    return sandbox


@pytest.mark.parametrize("name", ["tuned", "liked"])
def test_the_system_message_is_the_default_of_every_format(project, name):
    folder = project.results / "exports" / name
    in_gguf = GGUFReader(folder / "model.gguf").fields["tokenizer.chat_template"].contents()
    for part, template in (("hf", None), ("adapter", None), ("hf", in_gguf)):
        tokenizer = AutoTokenizer.from_pretrained(folder / part)
        options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        assert tokenizer.apply_chat_template(QUESTION, **options) == prompt(SYSTEM)
        assert tokenizer.apply_chat_template([{"role": "system", "content": "Hm"}, *QUESTION], **options) == prompt(
            "Hm"
        )
    assert f'SYSTEM """{SYSTEM}"""' in (folder / "Modelfile").read_text()


@pytest.mark.parametrize(("name", "has_system"), [("tuned", True), ("liked", True), ("bare", False)])
def test_a_chat_has_the_system_message(project, monkeypatch, name, has_system):
    prompts = []
    monkeypatch.setattr("lehr.inference.speaker.generate", lambda model, ids, *rest: prompts.append(ids) or [])
    speaker = lehr.load(project.results / "models" / name)
    speaker.chat("Tide?")
    assert (speaker.tokenizer.decode(prompts[0]) == prompt(SYSTEM)) == has_system


def test_a_stored_fine_tune_gives_the_system_message_of_its_manifest(tmp_path):
    tokenizer = bytes_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    (tmp_path / "manifest.json").write_text(json.dumps({"spec": {"settings": {"system": SYSTEM}}}))
    assert Chat(tokenizer, own_template(tokenizer)).write(QUESTION, ask=True) == prompt(SYSTEM)
    (tmp_path / "manifest.json").write_text('["the files of another program"]')
    assert own_template(tokenizer) == CHATML


@pytest.mark.parametrize("source", [CHATML, HEADINGS, "\n" + CHATML, TEMPLATES["parts"], TEMPLATES["thinks"]])
def test_a_default_system_message_is_written_as_a_given_one(tmp_path, source):
    tokenizer = bytes_tokenizer(tmp_path)
    turns = [*QUESTION, reply("Six."), user("Sure?")]
    wrapped = with_default_system(tokenizer, with_default_system(tokenizer, source, "An earlier one"), SYSTEM)
    given = Chat(tokenizer, source).prompt([{"role": "system", "content": SYSTEM}, *turns])
    assert Chat(tokenizer, wrapped).prompt(turns) == given
    assert default_system(wrapped) == SYSTEM and with_default_system(tokenizer, wrapped, None) == source


@pytest.mark.parametrize("name", ["tuned", "liked"])
def test_what_is_pushed_holds_no_text_and_no_path_of_the_user(project, name):
    for path, file in repository_files(project.results / "exports" / name).items():
        assert b"canary" not in file.read_bytes(), path
        assert not path.endswith("README.md") or "clerk" not in file.read_text()
