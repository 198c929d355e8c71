"""Commands that use a model."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from lehr.console import say
from lehr.pipeline.project import Project

commands = typer.Typer()

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the newline.

Model = Annotated[
    str, typer.Argument(help="The name of a model, which may still be training, or of an export, or a folder.")
]
MaxTokens = Annotated[int, typer.Option(min=0, help="The most tokens to write.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="Draw from the likeliest tokens that add up to this.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same text.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu, cuda:1 or mps. The default is an NVIDIA GPU, if any.")]
Plugins = Annotated[
    list[Path] | None, typer.Option(help="A file of plug-ins that a model from elsewhere needs. It will be run.")
]


@commands.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read it from standard input.")] = "",
    image: Annotated[Path | None, typer.Option(help="An image to caption.")] = None,
    audio: Annotated[Path | None, typer.Option(help="A recording to transcribe.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write the prompt as audio or video, by this file's suffix.")
    ] = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.95,
    seed: Seed = 0,
    device: Device = None,
    plugin: Plugins = None,
) -> None:
    """Print a model's continuation of a prompt, describe an image or a recording, or make audio or video."""
    from lehr.commands.preview import load_newest

    if sum(file is not None for file in (image, audio, output)) > 1:
        raise typer.BadParameter("give just one of --image, --audio and --output.")
    speaker = load_newest(Project.here(), model, device, plugin or ())
    text = _valid_text(sys.stdin.read() if prompt == "-" else prompt)
    sampling = {"temperature": temperature, "top_p": top_p, "seed": seed}
    if output:
        speaker.render(text, output, **sampling)
        say(f"Wrote {output}.")
    elif image:
        _show([speaker.describe(image, "image", text, max_tokens=max_tokens, **sampling)])
    elif audio:
        _show([speaker.describe(audio, "audio", text, max_tokens=max_tokens, **sampling)])
    else:
        _show(speaker.stream(text, max_tokens=max_tokens, **sampling))


@commands.command()
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.95,
    seed: Seed = 0,
    device: Device = None,
    plugin: Plugins = None,
) -> None:
    """Talk to a model, a message a line. /clear starts afresh, and /exit or Ctrl-D ends."""
    from lehr.commands.preview import load_newest

    speaker = load_newest(Project.here(), model, device, plugin or ())
    opening = [{"role": "system", "content": _valid_text(system)}] if system else []
    if speaker.template is None:
        say(f"{model} has no chat template, so it continues each message on its own.")
    messages = list(opening)
    while (line := _next_line()) != "/exit":
        if line == "/clear":
            messages = list(opening)
        elif line.strip():
            messages.append({"role": "user", "content": _valid_text(line)})
            reply = speaker.stream_chat(
                messages, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed + len(messages) // 3
            )
            messages.append({"role": "assistant", "content": _show(reply)})


@commands.command()
def examples(
    name: Annotated[str, typer.Argument(help="The name of a fine-tune.")],
    count: Annotated[int, typer.Option(min=0, help="How many examples to print.")] = 3,
    tokens: Annotated[bool, typer.Option("--tokens", help="List each example's tokens, with their ids.")] = False,
    dropped: Annotated[bool, typer.Option("--dropped", help="Name every record that is dropped, and why.")] = False,
) -> None:
    """Print a fine-tune's first examples, with ⟦brackets⟧ around the tokens that carry loss, and count the rest."""
    from lehr.commands.examples import describe_examples

    for paragraph in describe_examples(Project.here(), name, count, tokens, dropped):
        _show([paragraph])


@commands.command()
def push(
    export: Annotated[str, typer.Argument(help="An entry of `exports` that has been built.")],
    repository: Annotated[str, typer.Argument(help="OWNER/NAME on the Hugging Face Hub. It is made if need be.")],
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
) -> None:
    """Upload an export to the Hugging Face Hub. Nothing else in lehr publishes a model."""
    from lehr.export.push import push_export

    print(push_export(Project.here().folder(f"exports/{export}"), repository, private=not public))


def _next_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return "/exit"


def _valid_text(text: str) -> str:
    """Return the text as valid Unicode, or refuse it.

    Under LC_ALL=C, or when the input has another encoding, Python hands over bytes as lone surrogates.
    """
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise typer.BadParameter("the text is not UTF-8.") from None


def _show(pieces: Iterable[str]) -> str:
    """Print text as it comes, and return all of it. A terminal gets no control characters, which it would obey."""
    encoding = sys.stdout.encoding or "utf-8"
    text = ""
    for piece in pieces:
        text += piece
        if sys.stdout.isatty():
            piece = _CONTROL_CHARACTER.sub("\ufffd", piece)
        print(piece.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    print()
    return text
