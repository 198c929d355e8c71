"""Messages, chat templates and tokenizers for the tests of what is taught."""

import json

from helpers import write_jsonl
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from lehr.data.io.files import list_files
from lehr.data.sft.examples import ExampleEncoder
from lehr.data.sft.labels import label
from lehr.data.sft.messages import read_messages, read_tools
from lehr.data.tokens.tokenizer import Tokenizer, save_bytes_tokenizer
from lehr.params.methods import Sft

SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|pause|>", "<|done|>", "<|ask|>")
_ASK = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"


def _turns(body, only=""):
    return "{% for m in messages " + only + " %}<|im_start|>{{ m.role }}:" + body + "<|im_end|>{% endfor %}" + _ASK


def _calls(arguments):
    return _turns("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}(" + arguments + "){% endfor %}")


_TOOLS = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
_REPLY_TO_LAST_QUESTION = "m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role')"
TEMPLATES = {
    "calls": _TOOLS + _calls("{{ c.function.arguments | tojson }}"),
    "arguments as text": _TOOLS + _calls("{{ c.function.arguments }}"),
    "no calls": _turns("{{ m.content | trim }}", only="if m.role in ['system', 'user', 'assistant']"),
    "parts": _turns("{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "cuts reasoning": _turns("{{ m.content.split('</think>')[-1] }}").replace(_ASK, "")
    + _ASK.replace(":", ":<think>\n"),
    # Its prompt opens the reasoning, and it drops that once another question follows.
    "thinks": _TOOLS
    + _turns(
        "{% if " + _REPLY_TO_LAST_QUESTION + " %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    ).replace(_ASK, _ASK.replace(":", ":<think>")),
    # Each block of a reply has an end marker. The last reply and a call have their own, and only one call fits.
    "blocks": _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.thinking and loop.last %}(aside){{ m.thinking }}<|pause|><|im_start|>assistant:{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|ask|>"
    "{% elif m.role == 'assistant' and loop.last %}<|done|>{% else %}<|pause|>{% endif %}{% endfor %}" + _ASK,
}


def user(content):
    return {"role": "user", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, arguments):
    return {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}


def bytes_tokenizer(folder, special=SPECIAL):
    folder.mkdir(parents=True, exist_ok=True)
    save_bytes_tokenizer(folder, special)
    return Tokenizer(folder)


def sentencepiece_tokenizer(folder, style="legacy", byte_fallback=True, strips=False):
    """Letters, `▁oak` and perhaps bytes. Like Llama's, it puts `<s>` and a space before a text, in one of two ways."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁o", "▁oa", "▁oak", "\n", *map(chr, range(33, 127))]
    if byte_fallback:
        pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "o"), ("▁o", "a"), ("▁oa", "k")]
    backend = Backend(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    if style == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<unk>", "<s>", AddedToken("</s>", rstrip=strips, normalized=False)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


def read_examples(tokenizer, file, rows=None, **settings):
    """Return a file's examples and their encoder. `rows` are first written to it as JSON Lines."""
    if rows is not None:
        write_jsonl(file, rows)
    encoder = ExampleEncoder(Sft(origin="base", pairs=file.name, **{"bad_rows": "skip"} | settings), tokenizer, 4000)
    return list(encoder.examples(list_files(file.name, file.parent))), encoder


def labelled(chat, messages, tools=None):
    """Return the ids and the loss mask of a conversation that one sequence teaches whole."""
    (sequence,) = label(chat, read_messages(messages), read_tools(tools)).sequences
    return sequence
