"""The table of fine-tuning methods, and their settings.

A method is a row in `METHODS` and a module in `lehr/methods/`. Its section of params.yaml, its stage under both
engines, its estimates, `lehr smoke`, `lehr examples`, the report and the model card all follow from the row. The plan
reads this file, so a row names its code in strings, and imports no torch.
"""

import math
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from lehr.params.base import Count, Fraction, KeyProblem, Name, Positive, Seed, Span, length_of
from lehr.params.data import Reading, Validation
from lehr.params.optimizer import LearningRateCurve, Schedule
from lehr.params.plugin_use import Rewards, Use
from lehr.params.results import Eval, Matching
from lehr.params.runtime import Runtime
from lehr.params.synthetic import synthetic_name
from lehr.params.training import REPLAY_SHARE, Guards, Moments, StepMarks, Tuning

OTHER_TOKENIZER = (
    "it has another tokenizer than the model that it would teach, so their tokens do not correspond. Let it write "
    "examples instead, as the `teacher` of an entry of `synthetic`, and train on those by `sft`."
)
_PLENTY = 10_000  # From so many examples on, one epoch at the usual rate is enough.
_SHORT_REPLY = 12  # Tokens.
_MOST_FACTS = 300  # A fact must be met some dozen times, however many others there are.
_MOST_REPLAYED = 4096  # Examples in a whole run. With more, each of the few hundred replies would be learnt by heart.


class Pace(NamedTuple):
    """How a fine-tune goes through its examples."""

    epochs: float = 1
    batch: int = 16
    lr_factor: float = 1
    """How far above the usual rate a small download can train. `lr: auto` takes it."""
    replayed: int = 0
    """The parent's own replies that are added to each epoch."""


class FineTune(Tuning, Reading):
    """The settings that the entries of every method share."""

    EXAMPLE_FIELDS: ClassVar[tuple[str, ...]] = (
        *("pairs", "validation", "split", "limit", "max_length"),
        *("prompt", "chat", "chat_template", "system", "bos"),
    )

    pairs: str
    """The examples: a file, a folder, a glob or a URL."""
    prompt: str | None = None
    """A template over the file's fields. Without templates, each record's shape is told from its fields."""
    chat: bool | Literal["auto"] = "auto"
    """Treat prompt and completion as a user's message and its reply, under the chat template. `auto` does for a model
    that chats, unless `prompt` or `completion` has words of its own."""
    system: str | None = None
    """A system message for the conversations that have none. It becomes the default of the tuned model's template. The
    default is that of the model that is tuned, and `""` is none."""
    chat_template: str | None = None
    """A Jinja template, or a file that holds one. The default is the model's own, or else ChatML."""
    bos: bool | Literal["auto"] = "auto"
    """Put the start token before each raw prompt, and before each conversation whose template has none. `auto` does
    for a raw prompt, if the model's prompts have one."""
    max_dropped: float = Field(0.05, ge=0, le=1)
    """The largest share of the records that may be lost as overlong, empty, tied, unteachable or out of memory."""
    limit: Count | None = None
    """Read only this many records, from the start. The default is all."""
    max_length: Count | None = None
    """The most tokens in an example. Longer ones are counted and dropped. The default is the model's context."""
    validation: Validation = 0.1
    """The share of examples that is held out, or the path of held-out examples."""
    split: Literal["groups", "hash"] = "groups"
    """`groups` holds out that share, and keeps records that share a question together. With `hash`, each record's
    prompt alone decides, so adding records moves none."""
    method: Literal["lora", "full"] = "lora"
    """Train adapters, or every weight."""
    dropout: Fraction = 0.0
    """Dropout on the adapters' inputs."""
    moments: Moments = "auto"
    """AdamW's moments. `auto` is `8bit` in full tuning of a transformers model on a GPU without FSDP, else `fp32`."""
    lr: Positive | Literal["auto"] | None = "auto"
    """AdamW's peak rate. `null` is the model's usual one: for a transformers model 2e-4 with LoRA and 1e-5 in full, and
    for lehr's own 0.005 and 0.001, times (width / 128)^-0.5. `auto` is at most 0.003, and under `sft` it is higher for
    few examples."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's betas."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled decay of the matrices."""
    clip: Positive | None = 1.0
    """The largest gradient norm. `null` is no clipping."""
    warmup: Span = 0.03
    """Steps of warm-up, or up to 1.0 a share of the run. A cosine follows."""
    floor: float = Field(0.1, ge=0, le=1)
    """The final rate, as a share of the peak."""
    epochs: Annotated[float, Field(gt=0, le=10_000)] | Literal["auto"] = "auto"
    """Passes over the examples. It may be a fraction. `auto` is 1, and under `sft` up to 12 for few examples."""
    batch_examples: PositiveInt | Literal["auto"] = "auto"
    """Examples per step, over all ranks. `auto` is 16, and under `sft` from 8 to 32 by the number of examples."""
    stop_after: Span | None = None
    """Stop after this many steps, or up to 1.0 this share, of the full schedule. Raise or remove it to go on."""
    packing: bool = True
    """Pack short examples into rows, where the architecture keeps them apart. It changes speed, and not the loss."""
    eval_every: Count | None = None
    """Steps between scores on held-out examples. The best weights are kept."""
    keep: Literal["last", "best"] = "last"
    """Which step's weights become the model. `best` is the step with the lowest score, and needs `eval_every`."""
    eval_examples: PositiveInt = 256
    """Held-out examples in those scores. The scores before and after training use all."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints for resuming, beside those by the clock."""
    snapshot_every: Count | None = None
    """Steps between snapshots, each of which is scored and can be exported."""
    keep_snapshots: PositiveInt | None = None
    """How many of the newest snapshots stay. The default is all."""
    require_kernels: bool = True
    """On a GPU, stop at the start if the model has Mamba layers and their kernels are missing."""
    guards: Guards = Guards()
    """See `guards`."""
    replies: int = Field(3, ge=0, le=100)
    """Held-out prompts that the model answers before and after training, for the report."""
    seed: Seed = 0
    """Seed of the adapters and of the order of examples."""
    runtime: Runtime = Runtime()
    """Overrides of the `runtime` that it inherits from the model that it starts from."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if isinstance(self.validation, int):
            raise KeyProblem("validation", "must be a share below 1, such as 0.05, or a path.")
        if self.system and self.templated and self.chat is False:
            raise KeyProblem("system", "is for conversations. Remove `chat: false`, or put the text into `prompt`.")
        if self.stop_after == 0:
            raise KeyProblem("stop_after", "must be above 0.")
        return self

    def pace(self, examples: float, reply_tokens: float = 0) -> Pace:
        """Return how it trains on so many examples, whose replies have that mean length, with each `auto` resolved."""
        usual = self._usual_pace(max(1, examples), reply_tokens)
        epochs = usual.epochs if self.epochs == "auto" else self.epochs
        return usual._replace(
            epochs=epochs, batch=usual.batch if self.batch_examples == "auto" else self.batch_examples
        )

    def _usual_pace(self, examples: float, reply_tokens: float) -> Pace:
        return Pace()

    def last_step(self, planned_steps: int) -> int:
        """Return the step at which `stop_after` ends a schedule of so many steps."""
        stop = length_of(self.stop_after or planned_steps, planned_steps)
        return min(planned_steps, max(1, round(stop)))

    def schedule(self, planned_steps: int) -> tuple[LearningRateCurve, StepMarks]:
        """Return its learning rates and its marks, given the steps that its epochs come to."""
        curve = Schedule(name="cosine", warmup=self.warmup, floor=self.floor).curve(planned_steps, 1)
        return curve.model_copy(update={"steps": self.last_step(planned_steps)}), self.marks

    @property
    def marks(self) -> StepMarks:
        """The steps at which the loop saves or scores."""
        intervals = {"checkpoints": self.checkpoint_every, "snapshots": self.snapshot_every, "evals": self.eval_every}
        tables = {key: [(every, None)] for key, every in intervals.items() if every}  # One row each, with no end.
        return StepMarks.model_validate(tables | {"keep_snapshots": self.keep_snapshots})

    @property
    def samples_a_prompt(self) -> int:
        """The replies that the model writes for each example as it trains."""
        return 0

    def quantize_of(self, other_model: str) -> str | None:
        """Return the `quantize` of one of its method's `other_models`."""
        return self.quantize

    @property
    def pairs_key(self) -> str:
        """What params.yaml calls `pairs`. A method whose examples are no pairs may give that field an alias."""
        return type(self).model_fields["pairs"].alias or "pairs"

    @classmethod
    def example_keys(cls) -> list[str]:
        """List the keys that decide which examples it holds out, and which of their tokens count."""
        return [cls.model_fields[name].alias or name for name in cls.EXAMPLE_FIELDS]

    def reading_key(self) -> str:
        """Return what two entries have in common if they read their files alike, as those of a sweep mostly do."""
        return self.model_dump_json(include={*Reading.model_fields, *self.EXAMPLE_FIELDS, "max_dropped"})

    @property
    def templated(self) -> bool:
        """Whether templates say how a record becomes an example."""
        return self.prompt is not None

    @property
    def templates(self) -> list[str]:
        """The templates of the prompt and of the replies."""
        return ["{prompt}" if self.prompt is None else self.prompt]  # An empty prompt is allowed.


class Sft(FineTune):
    """An entry of `sft`."""

    EXAMPLE_FIELDS = (*FineTune.EXAMPLE_FIELDS, "completion", "messages")

    completion: str | None = Field(None, min_length=1)
    """A template over the file's fields. Only this part carries loss."""
    messages: str | None = None
    """The field that holds a conversation, if it is neither `messages` nor `conversations`."""
    objective: Use | None = None
    """An objective from `plugins`, in place of the cross-entropy."""
    replay: Fraction | Literal["auto"] = "auto"
    """The share of the training examples that are the parent's own replies to ordinary prompts, which keep it able to
    chat. `auto` is 0.2 if the parent chats, and less in a run of over 16,000 examples."""

    def pace(self, examples: float, reply_tokens: float = 0) -> Pace:
        """Return how it trains on so many examples, with its replay."""
        pace = super().pace(examples, reply_tokens)
        share = REPLAY_SHARE if self.replay == "auto" else self.replay
        replayed = examples * share / (1 - share)
        if self.replay == "auto":
            replayed = min(replayed, _MOST_REPLAYED / max(1, pace.epochs))
        return pace._replace(replayed=math.ceil(round(replayed, 6)))

    def _usual_pace(self, examples: float, reply_tokens: float) -> Pace:
        """Few examples give few steps, and so need more passes, smaller batches and a higher rate to be learnt."""
        batch = 8 if examples < _PLENTY / 4 else 16 if examples < 4 * _PLENTY else 32
        # A long reply counts as several examples. It shows a manner more than a fact, and would be learnt by heart.
        count = examples * max(1, reply_tokens / _SHORT_REPLY)
        if synthetic_name(self.pairs):
            count = min(examples, _MOST_FACTS)
        epochs = min(12, max(1, round((_PLENTY / count) ** 0.54)))
        return Pace(epochs, batch, lr_factor=min(5, max(1, (_PLENTY / count) ** (1 / 3))))

    @model_validator(mode="after")
    def _one_way_to_read(self) -> Self:
        if self.messages and self.templated:
            raise KeyProblem("messages", "cannot go with `prompt` or `completion`. Give one or the other.")
        return self

    @property
    def templated(self) -> bool:
        """Whether templates say how a record becomes an example."""
        return self.prompt is not None or self.completion is not None

    @property
    def templates(self) -> list[str]:
        """The templates of the prompt and of the completion."""
        return [*super().templates, self.completion or "{completion}"]


class Dpo(FineTune):
    """An entry of `dpo`. It also takes the settings of `sft`, but for `completion`, `messages` and `objective`."""

    EXAMPLE_FIELDS = (*FineTune.EXAMPLE_FIELDS, "chosen_template", "rejected_template")

    # `chosen` is the name of a method of all settings.
    chosen_template: str = Field("{chosen}", alias="chosen", min_length=1)
    """A template over the file's fields, for the better reply."""
    rejected_template: str = Field("{rejected}", alias="rejected", min_length=1)
    """A template for the worse reply."""
    beta: Positive = 0.1
    """The scale of the rewards. With a higher one, the model stays closer to the one that it starts from."""
    lr: Positive | Literal["auto"] | None = "auto"
    """AdamW's peak rate. The usual one is a tenth of that under `sft`: for a transformers model, 2e-5 with LoRA."""

    @property
    def templates(self) -> list[str]:
        """The templates of the prompt and of the two replies."""
        return [*super().templates, self.chosen_template, self.rejected_template]


class OnPolicy(FineTune):
    """The settings of the methods in which a model trains on its own replies."""

    EXAMPLE_FIELDS = (*FineTune.EXAMPLE_FIELDS, "reasoning")

    pairs: str = Field(alias="prompts")
    """The prompts: a file, a folder, a glob or a URL, in any shape that examples have. A record needs no reply."""
    max_tokens: Count = 128
    """The most tokens in a reply."""
    temperature: Positive = 1.0
    """That of the replies, and of the loss."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    reasoning: bool = False
    """Let a model reason before it answers, if its template can."""

    @property
    def samples_a_prompt(self) -> int:
        """The replies that the model writes for each prompt."""
        return 1

    @property
    def answer_template(self) -> str | None:
        """The template of the right answer, if one is given."""
        return None

    @property
    def needs_answers(self) -> bool:
        """Whether each record must have a right answer."""
        return False

    def stop_texts(self, chats: bool) -> list[str]:
        """Return the strings that end a reply."""
        return []


class Grpo(Matching, OnPolicy):
    """An entry of `grpo`. `batch_examples` counts prompts, and `auto` is 8."""

    EXAMPLE_FIELDS = (*OnPolicy.EXAMPLE_FIELDS, "answer", *Matching.model_fields)

    answer: str | None = Field(None, min_length=1)
    """A template for the right answer. The default is the field `answer`, or an example's reply. Of a list, any is."""
    reward: Rewards = Field("answer", validate_default=True)  # type: ignore[assignment]
    """`answer`, which is 1 for a reply that matches and else 0, or a reward from `plugins`. Several are added up: give
    their weights as in `{answer: 1, brevity: 0.2}`, or a list of blocks with a `name`, a `weight` and settings."""
    samples: int = Field(8, ge=2, le=256)
    """The replies to each prompt."""

    @property
    def samples_a_prompt(self) -> int:
        """The replies that the model writes for each prompt."""
        return self.samples

    @property
    def answer_template(self) -> str | None:
        """The template of the right answer, if one is given."""
        return self.answer

    @property
    def needs_answers(self) -> bool:
        """Whether each record must have a right answer."""
        return any(use.is_built_in for use in self.reward)

    def as_eval(self, chats: bool) -> Eval:
        """Return the evaluation that matches replies as its reward does."""
        matching = {key: getattr(self, key) for key in Matching.model_fields}
        return Eval(task="generate", path=self.pairs, prompt="{prompt}", chat=chats, **matching)

    def _usual_pace(self, examples: float, reply_tokens: float) -> Pace:
        return Pace(batch=8)


class Distill(OnPolicy):
    """An entry of `distill`."""

    teacher: Name
    """The model to learn from. It must have the same tokenizer."""
    quantize_teacher: Literal["nf4"] | None = None
    """Hold the teacher in 4 bits. The default is `quantize`."""

    def quantize_of(self, other_model: str) -> str | None:
        """Return the teacher's."""
        return self.quantize_teacher or self.quantize


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to fine-tune a model on examples."""

    name: str
    """Its section of params.yaml, its kind of stage and its rule. It is in fingerprints, so it can never change."""
    settings: type[FineTune]
    module: str
    """Has its feed, its objective and its score, and the `run(context)` that trains with them."""
    title: str
    """What the report and the model card call such training."""
    description: str
    """For the settings reference, and for `snakemake --list-rules`."""
    encoder: str = "lehr.data.sft.examples:ExampleEncoder"
    """The class that turns its records into token ids. The plan uses it too, so its module may not import torch."""
    revision: int = 1
    """Raise this when a fault is fixed. Stored results are then built again, but for those that a migration spares."""
    other_models: tuple[str, ...] = ()
    """The settings that name a model beside `from`, such as a teacher. Each is a need, with that name as its role."""
    sequences: int = 1
    """For estimates of memory and time: the sequences of one example, which go through the model together."""
    reference_passes: int = 0
    """For estimates of time: how often each training example is scored without gradients."""
    score: str | None = None
    """The name of the score on its held-out examples, if its stage writes one into `score_file`. Without one, it is
    judged by its loss on their completions."""
    score_label: str = "held-out loss"
    """What the report calls that score, or that loss."""

    @property
    def score_file(self) -> str | None:
        """Where its stage leaves its `score` in the model's folder, for the evaluation to report."""
        return self.score and f"{self.score}.json"

    def encoder_class(self) -> Any:
        """Import and return its `encoder`."""
        return resolve_name(self.encoder)


_ROWS = (
    Method(
        name="sft",
        settings=Sft,
        module="lehr.methods.sft",
        title="Fine-tuning",
        description="Supervised fine-tunes.",
        revision=2,
    ),
    Method(
        name="dpo",
        settings=Dpo,
        module="lehr.methods.dpo",
        title="Preference tuning",
        description="Fine-tunes on pairs of a better and a worse reply, by direct preference optimisation.",
        encoder="lehr.data.sft.preferences:PreferenceEncoder",
        revision=2,
        sequences=2,
        reference_passes=1,
        score="preferences",
        score_label="the share of held-out pairs ranked right",
    ),
    Method(
        name="grpo",
        settings=Grpo,
        module="lehr.methods.grpo",
        title="Reinforcement learning",
        description="Fine-tunes on the rewards of the model's own replies, by group relative policy optimisation.",
        encoder="lehr.data.sft.prompts:PromptEncoder",
        score="rewards",
        score_label="the score on held-out prompts",
    ),
    Method(
        name="distill",
        settings=Distill,
        module="lehr.methods.distill",
        title="Distillation",
        description="Fine-tunes towards a teacher, on the model's own replies.",
        encoder="lehr.data.sft.prompts:PromptEncoder",
        other_models=("teacher",),
        reference_passes=1,
        score="divergence",
        score_label="the held-out divergence from the teacher",
    ),
)
METHODS = {method.name: method for method in _ROWS}


def method_of(entry: FineTune) -> Method:
    """Return the method that an entry of params.yaml belongs to."""
    return next(method for method in METHODS.values() if type(entry) is method.settings)
