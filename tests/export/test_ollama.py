"""The Modelfile, in the real Ollama."""

import json

import pytest
import torch
from chat_helpers import reply, user
from helpers import Sandbox, write_jsonl
from ollama_helpers import ollama_server
from tuning_helpers import save_tokenizer, tiny_native

import lehr
from lehr.commands.init import presets
from lehr.data.sft.chat import Chat, with_default_system
from lehr.data.sft.chat_templates import CHATML, HEADINGS
from lehr.export.gguf_file import write_gguf
from lehr.export.modelfile import modelfile
from lehr.params.load import read_yaml

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
TEMPLATES = {
    "chatml": CHATML,
    "headings": HEADINGS,
    "default-system": "{% if messages[0].role != 'system' %}You are \"\"\"{{ '{{' }}é\\.{% endif %}" + _TURNS,
    # As Mistral's does, this one puts the system message into the last question.
    "system-last": "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}",
}
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [user("One?"), reply("Two."), user('Three "{{ .Prompt }}"?'), reply("Four."), user("Five?")]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.mark.xdist_group("ollama")
@pytest.mark.parametrize(
    ("name", "system"),
    [*((name, None) for name in TEMPLATES), ("system-last", 'Be\n"kind"'), ("chatml", 'Be """kind""".')],
)
def test_ollama_writes_the_prompts_that_the_model_was_tuned_on(ollama, tmp_path, name, system):
    tokenizer = save_tokenizer(tmp_path)
    chat = Chat(tokenizer, with_default_system(tokenizer, TEMPLATES[name], system))
    write_gguf(tiny_native(context=512), chat, tmp_path / "model.gguf", torch.float32, "tiny")
    text, has_template = modelfile(chat, "model.gguf", 512)
    (tmp_path / "Modelfile").write_text(text, encoding="utf-8")
    ollama.create(name, tmp_path / "Modelfile")
    assert has_template
    for messages in (TURNS[:1], TURNS, [SYSTEM, *TURNS[:1]], [SYSTEM, *TURNS]):
        written = ollama.chat(name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert written == chat.template.render(messages, ask=True)


def test_a_template_that_does_not_translate_is_left_out_and_not_guessed(tmp_path):
    numbered = Chat(save_tokenizer(tmp_path), _TURNS.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"))
    text, has_template = modelfile(numbered, "model.gguf", 128)
    assert not has_template and "TEMPLATE" not in text and 'PARAMETER stop "<|im_end|>"' in text


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.xdist_group("ollama")
def test_the_preset_takes_smollm_through_both_engines_into_ollama(ollama, tmp_path):
    """Snakemake builds as far as the fine-tune, and DVC does the rest. tests/pipeline runs `dpo` under Snakemake."""
    sandbox = Sandbox(tmp_path / "project", json.loads(json.dumps(read_yaml(presets()["assistant"]))))
    sums = [(f"What is {number} and 2?", f"{number + 2}.", "No idea.") for number in range(8)]
    write_jsonl(sandbox.root / "data/chat.jsonl", [{"messages": [user(q), reply(a)]} for q, a, _ in sums])
    keys = ("prompt", "chosen", "rejected")
    write_jsonl(sandbox.root / "data/preferences.jsonl", [dict(zip(keys, row, strict=True)) for row in sums])
    # One step at a higher rate leaves it to chance how long the model's replies become.
    brief = {"replies": 0, "batch_examples": 8, "epochs": 1, "lr": 1e-5}
    sandbox.set(runtime={"threads": 1}, sft={"tuned": brief}, dpo={"liked": brief}, sources=None, evals=None)
    sandbox.set(report={"sample_tokens": 2}, exports={"liked": {"scored_bytes": 500}})
    sandbox.snakemake("results/models/tuned/manifest.json")
    assert "models/tuned: cached" in sandbox.dvc("repro", "export@liked")

    ollama.create("liked", sandbox.results / "exports/liked/Modelfile")
    ours, messages = lehr.load(sandbox.results / "models/liked"), []
    for question, word in (("What is the capital of France?", "Paris"), ("And of Italy?", "Rome")):
        messages.append(user(question))
        answer = ollama.chat("liked", messages)
        assert word in answer["message"]["content"] and answer["done_reason"] == "stop"
        assert answer["prompt_eval_count"] == len(Chat(ours.tokenizer, ours.template).prompt(messages))
        messages.append(reply(answer["message"]["content"]))
