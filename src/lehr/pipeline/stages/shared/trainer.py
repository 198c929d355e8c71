"""The one job builder. A run, a cooldown, a phase and a fine-tune each give it a feed, an objective and an evaluator.

It loads the model, gives it any LoRA adapters, chooses the optimiser, names the checkpoints, and runs the loop.
"""

import json
import os
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lehr.data.tokens.tokenizer import Tokenizer, copy_tokenizer
from lehr.disk import read_json, write_text
from lehr.errors import about
from lehr.model.devices import DTYPES
from lehr.model.four_bit import four_bit_layers
from lehr.model.language_model import LanguageModel
from lehr.model.load_model import load_model, merged
from lehr.model.lora import Lora, add_adapters
from lehr.model.transformer import Transformer
from lehr.params.methods import FineTune
from lehr.params.model import Shape
from lehr.params.optimizer import OptimizerSettings
from lehr.params.training import LoraSettings, TrainingConfig
from lehr.pipeline.context import Context
from lehr.pipeline.store.contents import StoreContents
from lehr.pipeline.training_path import TrainingPath
from lehr.pipeline.workload import moments_precision, weight_precision
from lehr.train.checkpoint.checkpointer import RunFolders
from lehr.train.checkpoint.on_disk import LOG
from lehr.train.job import Job
from lehr.train.loaders.feed import Feed, OnPolicyFeed
from lehr.train.log import read_rows
from lehr.train.loop import train
from lehr.train.optim.fine_tuning import adapter_optimizer, eight_bit_optimizer
from lehr.train.precision import choose_precision, precision_of_stored

SAVE_REQUEST = "save-request"
"""The file beside a running stage's `partial` by which `lehr generate` asks it for a checkpoint."""
_HIGHEST_AUTO_RATE = 0.003
"""At twice this, small models ended worse on prose than token counts. At half, one did not learn to end a reply."""

_BEGAN_IN_BF16 = "began-in-bf16"


class Trainer:
    """A stage's model, from its first weights to its folder. The stage calls `train`, and then `save`."""

    def __init__(
        self, context: Context, settings: FineTune | TrainingConfig, origin: Path, key: str, shape: Shape | None = None
    ) -> None:
        """`origin` has the tokenizer, and the weights unless the model is a new one of some `shape`.

        `key` is the entry in params.yaml.
        """
        self.context = context
        self.settings = settings
        self.origin = origin
        self.key = key
        self.tokenizer = Tokenizer(origin)
        self.precision = self._precision(shape)
        self.lora: Lora | None = None
        torch.manual_seed(settings.seed)
        dtype = DTYPES[weight_precision(settings.lora is not None, self.precision, context.runtime)]
        self.model: LanguageModel
        if shape:
            self.model = Transformer(shape, self.tokenizer.size)
        else:
            self.model = load_model(origin, dtype, settings.quantize)

    def _precision(self, shape: Shape | None) -> str:
        """Resolve `runtime.precision`."""
        asked, ranks = self.context.runtime.precision, self.context.ranks
        config = {} if shape else read_json(self.origin / "config.json")
        device = ranks.device
        chosen = (
            choose_precision(asked, device, shape.width) if shape else precision_of_stored(asked, device, self.origin)
        )
        if asked != "auto" or ranks.device.type != "cpu":
            return chosen
        # fp32 is all that the author of a plug-in may have tried.
        has_plugin_layers = bool(shape.mixer or shape.mlp) if shape else "plugin_files" in config
        has_plugin = has_plugin_layers or bool(self.context.settings.get("objective"))
        (needs_fp32,) = ranks.any(chosen == "fp32" or has_plugin)  # The machines of one job may differ.
        return ranks.lead(lambda: self._as_it_began("fp32" if needs_fp32 else "bf16"))

    def _as_it_began(self, chosen: str) -> str:
        """Keep to fp32 in a resume of what began in it, such as on another CPU, or else the resume is not exact."""
        mark = self.context.out.parent / _BEGAN_IN_BF16
        if any(self.context.out.glob("*/step-*")):
            return chosen if mark.exists() else "fp32"
        if chosen == "bf16":
            mark.touch()
        else:
            mark.unlink(missing_ok=True)
        return chosen

    @property
    def is_sharded(self) -> bool:
        """Whether it trains under FSDP, and so may fit no one device."""
        return self.context.runtime.parallelism == "fsdp" and self.context.ranks.size > 1

    def move_to_device(self) -> None:
        """Move the model there for work ahead of the loop. A sharded one stays on the CPU until then."""
        if not self.is_sharded:
            self.model.to(self.context.ranks.device)

    def add_lora(self, settings: LoraSettings) -> None:
        """Freeze the model, and give it adapters. Its checkpoints then hold only those."""
        self.lora = Lora(**dict(settings))
        torch.manual_seed(self.settings.seed)
        with about(f"params.yaml: {self.key}"):
            add_adapters(self.model, self.lora)

    def tuning_rate(self, share: float = 1.0, capped: bool = True) -> float:
        """Return a share of the usual learning rate at which this model is fine-tuned."""
        usual = share * self.model.fine_tuning_lr(lora=self.settings.lora is not None)
        return min(usual, _HIGHEST_AUTO_RATE) if capped else usual

    def moments(self) -> str:
        """Return the precision of AdamW's moments, with `auto` resolved."""
        settings, on_gpus = self.settings, self.context.ranks.device.type == "cuda"
        lora = settings.lora is not None
        return moments_precision(settings.moments, self.model.profile, lora, on_gpus, self.context.runtime)

    def train(
        self, feed: Feed, optimizer: OptimizerSettings, steps: int, chat_template: str | None = None, **fields: Any
    ) -> dict[str, Any]:
        """Run the loop, from the furthest checkpoint in the store that fits. Returns the manifest's facts.

        `steps` are those of the whole schedule. `fields` are the `Job`'s that depend on what is taught, such as its
        `objective` and `evaluator`. `chat_template` is for `lehr chat`, until the model is saved with its own.
        """
        context, settings, code = self.context, self.settings, self.context.code
        path = TrainingPath(context.spec, context.spec.inputs(context.artefacts))
        other_runs = []
        earlier = []
        if context.ranks.leader:
            other_runs = context.stored_checkpoints()
            earlier = code.accepted(StoreContents(context.project).attempts(context.spec.id))

        curve, marks = settings.schedule(steps)
        if self.lora:
            fields["build_optimizer"] = adapter_optimizer(curve.steps, may_idle=isinstance(feed, OnPolicyFeed))
        elif self.moments() == "8bit":
            fields["build_optimizer"] = eight_bit_optimizer
        job = Job(
            name=context.spec.name,
            model=self.model,
            feed=feed,
            optimizer=optimizer,
            curve=curve,
            marks=marks,
            identity=path.identity(self.moments()),
            aliases=path.aliases(earlier),
            path_key=path.key,
            seed=settings.seed,
            guards=settings.guards,
            keeps_best=settings.keep == "best",
            **fields,
        )
        context.ranks.lead(lambda: context.record(planned_steps=steps, training=self._record(job, chat_template)))
        folders = RunFolders(
            folder=context.out,
            others=other_runs,
            logs=context.project.root / "logs",
            code=code.hash,
            any_code=code.policy == "keep",
            earlier=[attempt.checkpoints for attempt in earlier],
            save_request=context.out.parent / SAVE_REQUEST,
        )
        facts = train(job, context.runtime.model_copy(update={"precision": self.precision}), context.ranks, folders)
        if job.branch and context.ranks.leader:  # A cooldown's log starts where it leaves its trunk.
            rows = [json.dumps(row) + "\n" for row in read_rows(context.out / LOG) if row["step"] > job.branch.step]
            write_text(context.out / LOG, "".join(rows))
        return facts

    def _record(self, job: Job, chat_template: str | None) -> dict[str, Any]:
        """Return what another process needs to follow the training, and to load its checkpoints."""
        return {
            "steps": job.curve.steps,
            "tokens_before": job.feed.tokens(job.branch.step) if job.branch else 0,
            "sizes": self.model.sizes(),
            "origin": os.path.relpath(self.origin, self.context.project.work),
            "lora": asdict(self.lora) if self.lora else None,
            "chat_template": chat_template,
        }

    def save(self) -> None:
        """Write the model, with any adapters merged in, and its tokenizer. Only the leading rank calls this."""
        if self.lora:
            self.model = merged(self.model, self.lora, self.origin)
        self.model.save(self.context.out)
        copy_tokenizer(self.origin, self.context.out)

    def tuning_facts(self) -> dict[str, Any]:
        """Return the manifest's facts about the adapters and the moments."""
        moments = self.moments()
        if moments == "8bit":
            moments += f", by bitsandbytes {metadata.version('bitsandbytes')}"
        facts = {"lora": asdict(self.lora) if self.lora else None, "moments": moments}
        return facts | ({"four_bit": True} if four_bit_layers(self.model) else {})
