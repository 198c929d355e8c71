"""What the `sft` and `dpo` stages share: the model, its adapters, the optimiser, and what is saved and reported."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import Any

import torch

from lehr.console import say, warn
from lehr.data.sft.chat import ADD_BOS, default_system, generation_config, listed_stops, own_template
from lehr.data.sft.pairs import BaseEncoder, Example, Item
from lehr.data.tokenizer.text_tokenizer import Tokenizer, copy_tokenizer
from lehr.disk import read_json, write_json
from lehr.errors import LehrError
from lehr.evaluate.replies import Replies
from lehr.model.language_model import LanguageModel
from lehr.model.load_model import load_model
from lehr.model.lora import Lora, add_adapters, merge_adapters
from lehr.params.optimizer import OptimizerSettings
from lehr.params.schedule import COOLED_SHARE
from lehr.params.tuning import FineTune
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared.inputs import files
from lehr.pipeline.stages.shared.train_stage import note_training, train_stage, training_path
from lehr.train.job import Job
from lehr.train.loaders.pairs_feed import cpu_pass_tokens, packed_width
from lehr.train.optim.fine_tuning import adapter_optimizer, eight_bit_optimizer, require_mamba_kernels
from lehr.train.optim.moments import convert_moments
from lehr.train.optim.optimizers import Optimizer, build_optimizer
from lehr.train.precision import choose_precision

_HIGHEST_AUTO_RATE = 0.003
"""At twice this, small models ended worse on prose than token counts. At half, one did not learn to end a reply."""


class FineTuning:
    """A fine-tune in the making. A stage reads its data with `read`, and then hands its feed and loss to `train`."""

    def __init__(self, context: Context, settings: FineTune) -> None:
        self.context = context
        self.settings = settings
        self.key = f"{context.spec.kind}.{context.spec.name}"
        """Its entry in params.yaml."""
        self.base = context.need("model").folder
        self.precision = choose_precision(context.runtime.precision, context.ranks.device)
        self.is_sharded = context.runtime.parallelism == "fsdp" and context.ranks.size > 1
        self.model = self._load()
        self.tokenizer = Tokenizer(self.base)
        if settings.require_kernels:
            require_mamba_kernels(self.model, context.ranks.device)
        self.max_length = settings.max_length or self.model.context
        self.packed = packed_width(self.model) if settings.packing else 0

    def _load(self) -> LanguageModel:
        """Weights that train are fp32, as bf16 would round their updates away. Frozen ones may be bf16."""
        config = read_json(self.base / "config.json")
        stored_in_bf16 = (config.get("dtype") or config.get("torch_dtype")) == "bfloat16"
        fsdp = self.context.runtime.parallelism == "fsdp"
        stays_in_bf16 = self.settings.method == "lora" and self.precision == "bf16" and stored_in_bf16 and not fsdp
        model = load_model(self.base, torch.bfloat16 if stays_in_bf16 else torch.float32)
        if self.is_sharded:  # FSDP moves the model to the device a block at a time.
            return model
        return model.to(self.context.ranks.device)

    def read(self, encoder: BaseEncoder[Item]) -> tuple[list[Item], list[Item]]:
        """Return the training set and the validation set."""
        context, key, settings = self.context, self.key, self.settings
        validation_files = []
        if isinstance(settings.validation, str):
            validation_files = files(context, f"{key}.validation", settings.validation)
        held_out = {file.location for file in validation_files}  # They may lie in the folder that `pairs` names.
        listed = [file for file in files(context, f"{key}.pairs", settings.pairs) if file.location not in held_out]
        training, validation = encoder.sets(listed, validation_files)
        report = encoder.reader.report()
        if not training:
            raise LehrError(f"params.yaml: {key}.pairs: no example is left. {' '.join(report)}")
        self._require_most(encoder)
        if validation_files and not (validation or encoder.seen):
            raise LehrError(f"params.yaml: {key}.validation: no example is left. {' '.join(report)}")
        for sentence in report:
            warn(f"{key}: {sentence}")
        if encoder.seen:
            say(f"{context.spec.name}: {encoder.seen:,} held-out records are trained on too, and so are not scored")
        return training, validation

    def example_facts(
        self, encoder: BaseEncoder[Any], training: Sequence[Example], held_out: int, out_of_memory: Sequence[int]
    ) -> dict[str, Any]:
        """Count the records and the examples, and stop if too few were taught. `out_of_memory` indexes `training`."""
        reader = encoder.reader
        unfit = [training[index].where for index in out_of_memory]
        for where in dict.fromkeys(unfit):
            reader.drop("out of memory", f"{where}.")
        self._require_most(encoder)
        return {
            "records": {"read": reader.read, "seen": encoder.seen},
            "examples": {"train": len(training), "validation": held_out, "dropped": dict(reader.dropped)},
            "out_of_memory_examples": unfit,
        }

    def _require_most(self, encoder: BaseEncoder[Any]) -> None:
        try:
            encoder.reader.require_most()
        except LehrError as error:
            raise LehrError(f"params.yaml: {self.key}: {error}") from None

    def scored_in_training(self, validation: Sequence[Item]) -> list[Item]:
        """Return the held-out items that `eval_every` scores. Their keys are hashes, so this is a fixed sample."""
        return sorted(validation, key=lambda item: item.key)[: self.settings.eval_examples]

    def train(
        self,
        encoder: BaseEncoder[Any],
        feed: Any,
        held_out: Sequence[Example],
        lr_share: float = 1.0,
        **details: Any,
    ) -> dict[str, Any]:
        """Train, write the model with any adapters merged in, and return the facts that all fine-tunes have.

        `held_out` has the prompts that the model may be asked. `lr_share` scales the model's default learning rate.
        `details` are the fields of the `Job` that depend on the loss. Under LoRA, checkpoints hold only the adapters.
        """
        context, settings, model = self.context, self.settings, self.model
        ranks = context.ranks
        if ranks.device.type == "cpu" and context.runtime.micro_batch == "auto":
            feed.most = cpu_pass_tokens(model)
        asks = ranks.leader and not self.is_sharded  # A model that needs sharding fits no one device.
        replies = Replies(held_out, settings.replies if asks else 0, self.tokenizer, encoder.stops())
        replies.ask(model, "before")

        lora = self._add_lora(encoder) if settings.method == "lora" else None
        lora_settings = asdict(lora) if lora else None
        path = training_path(context)
        curve = path.curve(feed.steps)
        ranks.lead(lambda: context.record(planned_steps=feed.steps))
        moments = self._moments()
        lr = self._peak_rate(lr_share)
        job = Job(
            name=context.spec.name,
            model=model,
            feed=feed,
            optimizer=OptimizerSettings(
                name="adamw", lr=lr, betas=settings.betas, weight_decay=settings.weight_decay, clip=settings.clip
            ),
            curve=curve,
            identity=path.identity(moments),
            seed=settings.seed,
            marks=path.marks,
            guards=settings.guards,
            build_optimizer=_optimizer_builder(lora, moments, curve.steps),
            convert_state=convert_moments,
            keeps_best=settings.keep == "best",
            **details,
        )
        template = encoder.chat.source if encoder.chatted else None
        note_training(context, job, self.base, lora=lora_settings, chat_template=template)
        facts = train_stage(context, job)
        # A cosine of a few steps takes its last one well above its floor. Still, no more can be done to cool it.
        if facts["steps"] == feed.steps and facts["status"] == "done" and "kept_step" not in facts:
            facts["cooled"] = facts["cooled"] or settings.floor <= COOLED_SHARE
        if facts["status"] != "done":
            say(f"In a fine-tune these settings are {self.key}.lr (now {lr:.2g}), warmup and clip.")
        elif ranks.leader:
            replies.ask(model, "after")
            facts["replies"] = replies.rows
            self._save(encoder)
        return {
            "hardware": "{ranks} × {device}".format_map(facts["runtime"]),
            "hours": round(facts["train_seconds"] / 3600, 6),
            "moments": f"8bit, by bitsandbytes {metadata.version('bitsandbytes')}" if moments == "8bit" else moments,
            **facts,
            **model.sizes(),
            "planned_steps": feed.steps,
            "lr": lr,
            "lora": lora_settings,
            "packed": bool(self.packed),
        }

    def _peak_rate(self, share: float) -> float:
        asked = self.settings.lr
        usual = share * self.model.fine_tuning_lr(lora=self.settings.method == "lora")
        if asked == "auto":
            return min(usual, _HIGHEST_AUTO_RATE)
        return asked or usual

    def _add_lora(self, encoder: BaseEncoder[Any]) -> Lora:
        """Add LoRA adapters to the model, and return their settings."""
        settings = self.settings
        embeddings = settings.adapt_embeddings
        if embeddings == "auto":
            # The chat template may end a turn with a token that pretraining never showed. A frozen head could not tell
            # that token from the other unused ones.
            new_stop_token = encoder.stops() != listed_stops(self.tokenizer)
            has_float_table = any(isinstance(module, torch.nn.Embedding) for module in self.model.modules())
            embeddings = new_stop_token and has_float_table
        alpha = settings.alpha or 2 * settings.rank
        lora = Lora(settings.rank, alpha, settings.dropout, tuple(settings.targets), embeddings)
        torch.manual_seed(settings.seed)
        try:
            add_adapters(self.model, lora)
        except LehrError as error:
            raise LehrError(f"params.yaml: {self.key}: {error}") from None
        return lora

    def _moments(self) -> str:
        """Return the precision of AdamW's moments, with `auto` resolved."""
        if self.settings.moments != "auto":
            return self.settings.moments
        worth_it = self.model.prefers_8bit_moments and self.settings.method == "full"
        supported = self.context.ranks.device.type == "cuda" and self.context.runtime.parallelism != "fsdp"
        return "8bit" if worth_it and supported else "fp32"

    def _save(self, encoder: BaseEncoder[Any]) -> None:
        out = self.context.out
        merge_adapters(self.model.cpu().float())  # In fp32, or bf16 would round small updates away.
        self.model.save(out)
        copy_tokenizer(self.base, out)
        if encoder.chatted or self.settings.chat_template or default_system(own_template(self.tokenizer)):
            encoder.chat.save(out)
        prompting: dict[str, Any] = {"eos_token_id": encoder.stops()}
        if self.settings.bos is True or not encoder.chatted:
            prompting[ADD_BOS] = encoder.bos
        write_json(out / "generation_config.json", generation_config(self.base) | prompting)


def _optimizer_builder(lora: Lora | None, moments: str, steps: int) -> Callable[..., Optimizer]:
    if lora:
        return adapter_optimizer(steps)
    if moments == "8bit":
        return eight_bit_optimizer
    return build_optimizer
