"""Settings of evaluations and of the report."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, WithJsonSchema, field_validator, model_validator

from lehr.params.base import Count, KeyProblem, Name, Positive, Settings, Size
from lehr.params.data import Reading

OPEN_BOOK = ".open-book"
"""What ends the name of a score on questions that come with their passages."""
_ASKING = {"prompt", "answer", "labels", "shots", "boundary", "chat", "system", "group_by"}
# The settings that only some tasks read, and those that each task cannot do without.
_READS = {
    "text": {"field", "stride", "group_by"},
    "parallel": {"field", "stride", "languages"},
    "last_word": {"field", "boundary", "group_by"},
    "choice": {*_ASKING, "choices", "continuation", "blank", "first_label", "answer_is", "separator"},
    "generate": {*_ASKING, "separator", "max_tokens", "stop", "pattern", "ignore", "match", "reasoning", "passage"},
    "lm_eval": {"tasks", "include_path", "shots", "boundary", "chat", "system"},
}
_REQUIRES = {
    "text": ("path",),
    "parallel": ("languages",),
    "last_word": ("path",),
    "choice": ("path", "choices"),
    "generate": ("path", "prompt"),
    "lm_eval": ("tasks",),
}


def _number_as_text(value: Any) -> Any:
    """YAML reads `answer: 0` as a number, but it is a template without fields."""
    return str(value) if type(value) is int else value


Template = Annotated[str, BeforeValidator(_number_as_text), WithJsonSchema({"type": ["string", "integer"]})]


class Matching(Settings):
    """How a generated reply is compared with its answer."""

    stop: list[str] | None = None
    """Strings that end a generated answer. The default is a line break, and under a chat template none."""
    match: Literal["exact", "contains"] | None = None
    """Whether a reply must be the answer, or only have its words. The default is `contains` under `chat` without a
    `pattern`, and else `exact`."""
    pattern: str | None = None
    """A regular expression whose last match, or its first group, is compared. It applies to both sides."""
    ignore: str | None = None
    """A regular expression for what to delete from both sides first, such as `[,$]`."""

    @field_validator("pattern", "ignore")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}.") from None
        return pattern

    @field_validator("stop")
    @classmethod
    def _none_empty(cls, stop: list[str] | None) -> list[str] | None:
        if "" in (stop or ()):
            raise ValueError("holds an empty string, which would end every answer at once.")
        return stop

    def stop_texts(self, chats: bool) -> list[str]:
        """Return the strings that end a reply."""
        default = [] if chats else ["\n"]
        return default if self.stop is None else self.stop


class Eval(Matching, Reading):
    """An entry of `evals`."""

    task: Literal["text", "parallel", "choice", "last_word", "generate", "lm_eval"] = "text"
    """Bits per byte, the same on parallel text, multiple choice, last-word prediction, generation, or tasks of
    lm-evaluation-harness."""
    path: str | None = None
    """The files to measure on, named as a source's are."""
    languages: dict[Name, str] = {}
    """For `parallel`, each language's file. Line for line, they say the same."""
    field: str = "text"
    """The field or column that holds a record's text."""
    limit: Count | None = None
    """Score only a fixed sample of this many records, spread evenly over the files. The default is all."""
    group_by: str | None = None
    """Also give a score for each value of this field, or with `file`, for each file."""
    models: list[Name] | None = None
    """The models to score. The default is all."""
    stride: Count | None = None
    """Tokens that each window moves on by. The default is the context; less gives each token more to go on."""
    prompt: str | None = None
    """For `choice` and `generate`, a template over a record's fields, such as `"Q: {question}\\nA:"`. `""` is none."""
    choices: list[Template] | str | None = None
    """A template for each choice, or the name of a field that holds a list of them."""
    continuation: str | None = None
    """For a choice between contexts, a template for the text that follows each choice. Only that text is scored."""
    blank: str | None = None
    """For a choice between contexts, the mark in the prompt that each choice replaces. What follows it is scored."""
    answer: Template | list[Template] | None = None
    """A template for the right answer: for `choice`, its number, letter or text. The default is `{answer}`. Of a list
    of templates, or a field that holds a list, any entry is right."""
    labels: str | None = None
    """A file with each record's answer on a line of its own, in place of `answer`."""
    answer_is: Literal["auto", "number", "letter", "text"] = "auto"
    """How an answer names its choice. `auto` takes any, and stops at an answer that could name two."""
    first_label: Literal[0, 1] = 0
    """The number of the first choice."""
    separator: str = " "
    """What stands between a prompt and its answer."""
    shots: NonNegativeInt = 0
    """Records from the start that go before every prompt, with their answers. They are not scored. For `lm_eval`, the
    default is each task's own."""
    boundary: bool | None = None
    """Whether the boundary token comes before each prompt. The default is the tokenizer's own start token if it adds
    one, as in lm-eval."""
    max_tokens: Count = 64
    """The most tokens to generate for an answer."""
    reasoning: bool = False
    """With `chat`, let a model reason before it answers, if its template can. That counts towards `max_tokens`."""
    passage: str | None = None
    """A template for the text that answers a question. It goes before each prompt in a score `NAME.open-book`."""
    chat: bool = False
    """Ask each question as a user's message, under the chat template of each model that has one."""
    system: str | None = None
    """With `chat`, a system message."""
    tasks: list[str] = []
    """For `lm_eval`, the names of the harness's tasks, groups or tags. Each gets a score, as `NAME.TASK`."""
    include_path: str | None = None
    """For `lm_eval`, a folder of your own task files, in the harness's format."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        """The harness's command line takes names with commas between them."""
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _fits_its_task(self) -> Self:
        for key in self.chosen():
            tasks = [task for task, reads in _READS.items() if key in reads]
            if tasks and self.task not in tasks:
                raise KeyProblem(key, f"has no effect on task {self.task}. It is for {' and '.join(tasks)}.")
        if self.task == "choice" and self.prompt is None and not self.continuation:
            raise KeyProblem("prompt", 'is required for task choice. To compare whole texts, write `prompt: ""`.')
        for key in _REQUIRES[self.task]:
            if not getattr(self, key):
                raise KeyProblem(key, f"is required for task {self.task}.")
        if self.task == "lm_eval":
            for key in ("path", *self.reading().chosen()):
                if key in self.chosen():
                    raise KeyProblem(key, "has no effect on task lm_eval. Your own task files go in `include_path`.")
        if self.system and not self.chat:
            raise KeyProblem("system", "is for the chat template. Add `chat: true`, or put the text into `prompt`.")
        if self.chat and (self.continuation or self.blank or self.prompt == ""):
            raise KeyProblem("chat", "needs a question and its answers, and this task compares whole texts.")
        if self.continuation and self.blank:
            raise KeyProblem("blank", "takes the place of `continuation`. Give one of the two.")
        if self.languages and self.path:
            raise KeyProblem("path", "has no effect on task parallel, whose files go under `languages`.")
        if self.labels and self.answer:
            raise KeyProblem("labels", "takes the place of `answer`. Give one of the two.")
        if isinstance(self.choices, list) and len(self.choices) < 2:
            raise KeyProblem("choices", "needs two templates or more. For a field that holds a list, give its name.")
        return self

    def chosen(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults. For `lm_eval`, `shots: 0` is one of them."""
        overrides_shots = self.task == "lm_eval" and "shots" in self.model_fields_set
        return super().chosen() | ({"shots": self.shots} if overrides_shots else {})

    def full(self) -> dict[str, Any]:
        """Return every setting. For `lm_eval`, `shots` is each task's own unless it is written."""
        values = super().full()
        if self.task == "lm_eval" and "shots" not in self.model_fields_set:
            del values["shots"]
        return values

    @property
    def matching(self) -> str:
        """Its `match`, or the default."""
        return self.match or ("contains" if self.chat and not self.pattern else "exact")

    def with_passage(self) -> "Eval":
        """Return the same questions, asked after their passages."""
        return self.model_copy(update={"prompt": f"{self.passage}\n\n{self.prompt}", "passage": None})

    def paths(self) -> dict[str, str]:
        """Its files, by the key below the entry that names them."""
        named = {"path": self.path, "labels": self.labels} | {f"languages.{k}": v for k, v in self.languages.items()}
        return {key: path for key, path in named.items() if path}


Label = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]


class Reference(Settings):
    """An entry of `report.references`: someone else's result, shown in the table and never fitted."""

    parameters: Count
    """Its size."""
    tokens: Count
    """Its training tokens."""
    bpb: Positive
    """Its bits per byte, as reported."""
    note: str = ""
    """Where the figure is from, and what text it was measured on."""


class Report(Settings):
    """The `report` block."""

    metric: str | dict[str, Positive] | None = None
    """The text score that the table ranks by and laws are fitted to, or several with their weights, such as
    `{en: 2, de: 1}`. The default is the mean over the sources."""
    target_tokens: Count | None = None
    """The length of the real run that a mixture is advised for, which decides how often its sources would repeat. The
    default is the longest run's, and at least four times that of the small runs."""
    predicted: list[Name] = []
    """The runs that the report sets beside the scaling law's prediction. `lehr predict --add` lists its runs here."""
    labels: dict[Label, Label] = {}
    """What tables and figures call models, scores, settings and their values, such as `{optimizer.lr: Rate}`."""
    columns: list[str] = []
    """The columns of the table of scores: any scores and settings, and `metric`, `parameters`, `tokens`, `flops` or
    `seeds`. The default is what was varied, and every score."""
    parameters: Literal["all", "non_embedding"] = "all"
    """Which parameters a law counts."""
    may_vary: list[str] = []
    """Settings that you tune for each size, such as `optimizer.lr`. Models that differ in them still share a law."""
    tokens_per_parameter: Positive = 20
    """The budget that the table calls 100% of optimal. 20 is Chinchilla's."""
    references: dict[str, Reference] = {}
    """Outside results for the table, by name."""
    validation_bytes: Size = 2_000_000
    """The most text that is scored of each source's validation split. Of a larger one, a fixed sample is taken."""
    context: Count | None = None
    """The longest window to score in. The default is each model's own, but 2,048 for a download on whole texts."""
    prompts: list[str] = ["The"]
    """What each model's samples start from."""
    sample_tokens: PositiveInt = 48
    """The length of a sample."""

    @field_validator("metric", mode="before")
    @classmethod
    def _name_or_weights(cls, value: Any) -> Any:
        """Say what is wrong here, since pydantic would report only that the weights are no name."""
        if isinstance(value, list):
            return dict.fromkeys(map(str, value), 1)
        for score, weight in value.items() if isinstance(value, dict) else ():
            if type(weight) not in (int, float) or not 0 < weight < math.inf:
                raise ValueError(f"the weight of {score} must be a number above 0, not {weight!r}.")
        return value

    @property
    def weights(self) -> dict[str, float]:
        """The scores that `metric` names, with their weights."""
        return {self.metric: 1.0} if isinstance(self.metric, str) else self.metric or {}
