"""A model together with its tokenizer: text in, text out. This is what `lehr.load` returns."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lehr.console import warn
from lehr.data.io.text_stream import BadRow
from lehr.data.sft.chat import Chat, adds_bos, listed_stops, own_template
from lehr.data.sft.chat_templates import PLAIN
from lehr.data.sft.messages import Message
from lehr.data.tokens.tokenizer import Tokenizer, require_embeddings
from lehr.disk import read_json
from lehr.errors import LehrError, nearest
from lehr.inference.generate import Sampler, generate
from lehr.inference.media_model import MediaModel
from lehr.model.devices import require_kernels
from lehr.model.language_model import LanguageModel
from lehr.model.load_model import load_model
from lehr.params.load import load_params
from lehr.registry.lookup import naming

_HELD_BACK = 8  # Tokens to wait for the rest of a character. After that, its bytes are just not valid.


class Speaker:
    """A model and its tokenizer, which continue text and answer messages. `lehr generate` and `lehr chat` use it.

    Every method that writes text takes `max_tokens`, `temperature` (0 is greedy), `top_p` and `seed`.
    """

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.template = own_template(tokenizer)
        """The chat template. It is None for a model that was never taught to chat."""

    def generate(self, prompt: str, **sampling: Any) -> str:
        """Return the text that follows a prompt."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """Yield the text that follows a prompt, in pieces, as it is generated."""
        return self._generate_text(self.prompt_ids(prompt), **sampling)

    def chat(self, messages: str | Sequence[Message], tools: Any = None, **sampling: Any) -> str:
        """Return the reply to a message, or to a list of {"role": ..., "content": ...}. `tools` are as OpenAI's."""
        return "".join(self.stream_chat(messages, tools, **sampling))

    def stream_chat(self, messages: str | Sequence[Message], tools: Any = None, **sampling: Any) -> Iterator[str]:
        """Yield the reply in pieces. When the context is too short for all turns, the oldest are left out.

        A model without a chat template continues the last message, as it would a prompt.
        """
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        if not turns or not all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns):
            raise LehrError("messages must be a string, or a list of dictionaries with a role and a content.")
        if self.template is None:
            if tools:
                raise LehrError("this model has no chat template, so it cannot be given tools.")
            return self.stream(turns[-1]["content"], **sampling)
        oldest = 1 if turns[0]["role"] in ("system", "developer") else 0  # A system message always stays.
        reply_tokens = min(sampling.get("max_tokens", 256), self.model.context // 4)
        max_prompt_tokens = self.model.context - reply_tokens
        ids = self._chat.prompt(turns, tools)
        while len(ids) > max_prompt_tokens:
            later_questions = [index for index in range(oldest + 1, len(turns)) if turns[index]["role"] == "user"]
            if not later_questions:
                break
            del turns[oldest : later_questions[0]]  # A message and its reply, with any tool calls and their results.
            ids = self._chat.prompt(turns, tools)
        return self._generate_text(ids, **sampling)

    def describe(self, file: str | Path, modality: str = "image", start: str = "", **sampling: Any) -> str:
        """Return the caption of an `image` or the transcript of some `audio`, going on from the text `start`."""
        from lehr.data.media.convert import decode

        task = {"image": "caption", "audio": "transcribe"}[modality]
        media = MediaModel(self.model, self.tokenizer)
        try:
            rows = decode(Path(file).read_bytes(), media.require(task))
        except OSError as error:
            raise LehrError(f"{file}: {error.strerror}.") from None
        except BadRow as error:
            raise LehrError(f"{file}: {error.reason}: {error}.") from None
        ids = media.describe(task, rows, self.tokenizer.encode(_one_text("start", start)), **sampling)
        return self.tokenizer.decode(list(ids))

    def render(self, text: str, file: str | Path, **sampling: Any) -> None:
        """Write audio or video for a text. The file's suffix says which, and in what format."""
        from lehr.data.media.convert import audio_file, modality_of, video_file

        text = _one_text("the text", text)
        media = MediaModel(self.model, self.tokenizer)
        suffix = Path(file).suffix
        if modality_of(suffix) == "audio":
            content = audio_file(media.speak(text, **sampling), media.require("speak"), suffix)
        else:
            content = video_file(media.film(text), media.require("film"), suffix)
        try:
            Path(file).write_bytes(content)
        except OSError as error:
            raise LehrError(f"{file} cannot be written: {error.strerror}.") from None

    def prompt_ids(self, prompt: str) -> list[int]:
        """Return the token ids that the model reads for a raw prompt."""
        ids = self.tokenizer.encode(_one_text("the prompt", prompt))
        if adds_bos(self.tokenizer) or not ids:
            return [self.tokenizer.boundary, *ids]
        return ids

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.tokenizer, self.template or PLAIN)

    def _generate_text(self, ids: list[int], max_tokens: int = 256, seed: int = 0, **sampling: Any) -> Iterator[str]:
        if max_tokens < 0:
            raise LehrError("max_tokens must be 0 or more.")
        if len(ids) > self.model.context:
            warn(f"the prompt has {len(ids):,} tokens, and the model reads only the last {self.model.context:,}.")
        require_embeddings(self.tokenizer, self.model.vocab_size, [ids])
        stops = self._chat.stops() if self.template else listed_stops(self.tokenizer)
        return self._pieces(ids, generate(self.model, ids, max_tokens, stops, Sampler(**sampling), seed))

    def _pieces(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """Decode tokens as they come, into pieces of whole characters.

        Each token is decoded after those before it, as some tokenizers drop the space at the start of a text.
        """
        decode = self.tokenizer.decode
        before = prompt[-_HELD_BACK:]
        pending = []
        for token in tokens:
            pending.append(token)
            text = decode(before + pending)[len(decode(before)) :]
            awaits_more_bytes = text.endswith("\ufffd") and len(pending) < _HELD_BACK
            if text and not awaits_more_bytes:
                yield text
                before = pending
                pending = []
        if pending:
            yield decode(before + pending)[len(decode(before)) :]


def _one_text(what: str, value: object) -> str:
    """Refuse all but a string. The tokenizer would read a list of two as a pair, and join them."""
    if not isinstance(value, str):
        hint = " For several, make a call for each." if isinstance(value, list | tuple) else ""
        raise LehrError(f"{what} must be one string, and not a value of type {type(value).__name__}.{hint}")
    return value


def load(path: str | Path, device: str | None = None, plugins: Sequence[str | Path] = ()) -> Speaker:
    """Load the model in a folder, or of that name in this project's results, onto the GPU if there is one.

    `plugins` are the files in which to find any plug-in layers that it has. For one of this project's own results, the
    default is those that params.yaml lists.
    """
    folder = find_model(path)
    target = usable_device(device)
    has_bf16 = target.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    plugin_files = [plugins] if isinstance(plugins, str | Path) else plugins
    with naming(plugin_files or _project_plugins(folder), allow_edits=True):
        model = load_model(folder, torch.bfloat16 if has_bf16 else torch.float32)
    model.to(target).decode_in_bf16()
    return Speaker(model, Tokenizer(folder))


def usable_device(name: str | None) -> torch.device:
    """Return the device of a name, or with none, a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise LehrError(f"the device '{name}' cannot be used: {str(error).splitlines()[0]}") from None
    require_kernels(device)
    return device


def _project_plugins(folder: Path) -> list[str]:
    """Return the `plugins` of the project in the working directory, if the model is its own and needs some.

    A folder from elsewhere could bring a params.yaml of its own along, so only one under results/ counts.
    """
    is_project_result = folder.resolve().is_relative_to(Path("results").resolve()) and Path("params.yaml").is_file()
    if is_project_result and "plugin_files" in read_json(folder / "config.json"):
        return load_params("params.yaml").plugins
    return []


def find_model(path: str | Path) -> Path:
    """Return the folder that a path, or the name of a model or an export, stands for."""
    given = Path(path).expanduser()
    results = Path("results")
    for folder in (given, given / "hf", results / "models" / given, results / "exports" / given / "hf"):
        if (folder / "config.json").is_file():
            return folder
    if (results / "models" / given).is_dir() or given.exists():
        raise LehrError(f"{path} holds no model: it has no config.json. Checkpoints and diverged runs have none.")
    names = sorted(file.parent.name for file in results.glob("models/*/config.json"))
    hint = nearest(str(path), names) if names else "Run the pipeline first, or go to the project's folder."
    raise LehrError(
        f"'{path}' is neither a folder nor a model in results/models, where one appears once it is trained. {hint}"
    )
