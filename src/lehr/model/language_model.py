"""What training, evaluation and generation ask of a model, be it lehr's own or a downloaded one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lehr.hardware import decodes_in_bf16
from lehr.model import loss
from lehr.model.cache import Cache
from lehr.model.kernels.matmul import DecodingWeights, linear
from lehr.model.loss import IGNORE
from lehr.model.probe import Probed
from lehr.params.model import Profile

_CAPPED_ROWS = 256  # Rows of soft-capped logits that exist at once.


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass. Short rows are padded on the right, with ignored targets."""

    inputs: Tensor
    """The token ids, [rows, length]."""
    targets: Tensor
    """The token that should follow each input, or IGNORE."""
    positions: Tensor | None = None
    """For packed rows, each token's place in its own example. No token sees past a 0."""
    labelled: Tensor | None = None
    """The flat indices of the targets that count. When given, logits are built for these alone."""
    candidates: Tensor | None = None
    """For a sampled softmax, the only tokens that get logits, in rising order."""
    log_chances: Tensor | None = None
    """The logarithm of each candidate's chance of being one."""
    has_branches: bool = False
    """Whether `positions` also step back to other places than 0, where several replies follow one prompt."""

    @classmethod
    def padded(cls, inputs: Sequence[Any], targets: Sequence[Any]) -> Self:
        """Build a batch from rows of unequal length."""

        def stack(rows: Sequence[Any], fill: int) -> Tensor:
            tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
            return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill)

        labels = stack(targets, IGNORE)
        labelled = (labels.flatten() != IGNORE).nonzero().flatten()
        return cls(stack(inputs, 0), labels, labelled=labelled)

    @classmethod
    def idle(cls) -> Self:
        """Build a batch without loss, for a rank that has no work but must join the others' collectives."""
        return cls(torch.zeros(1, 2, dtype=torch.long), torch.full((1, 2), IGNORE))

    def to(self, device: torch.device) -> Self:
        """Return the batch on a device."""
        if device.type == "cpu":
            return self
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved = {name: _copy(value, device) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. From pinned memory, which only CUDA has, the host does not wait for that."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class LanguageModel(nn.Module, ABC):
    """A causal model, seen as hidden states and a linear head.

    Keeping the head apart lets the loss build the logits a few rows at a time. A subclass writes the abstract methods,
    and the others have defaults that suit a plain transformer.
    """

    context: int
    vocab_size: int
    profile: Profile
    """Its sizes, without any LoRA adapters."""
    training_length: int
    """The length of the sequences that its FLOPs are counted for."""
    isolates: bool = False
    """Whether it honours `Batch.positions`, so that packed examples cannot see each other."""
    takes_branches: bool = False
    """Whether it also honours `Batch.has_branches`."""
    cap: float | None = None
    """The soft cap on its logits, as Gemma 2 has one."""
    decoding_weights: DecodingWeights | None = None

    @abstractmethod
    def hidden(self, batch: Batch) -> Tensor:
        """Return the states that the head reads, [rows, length, width]."""

    @abstractmethod
    def head_weight(self) -> Tensor:
        """Return the matrix that turns a hidden state into logits, [vocabulary, width]."""

    @abstractmethod
    def new_cache(self) -> Cache:
        """Return a cache that has read nothing."""

    @abstractmethod
    def decode(self, ids: Tensor, cache: Cache, last: Tensor | None = None) -> Tensor:
        """Read `ids`, [rows, length], into a cache, and return the logits that follow them.

        Where rows end in padding, `last` has the column of each one's last id.
        """

    @abstractmethod
    def layers(self) -> Sequence[nn.Module]:
        """Return the repeated blocks, which are the units of compiling, sharding and activation checkpointing."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the weights and the config, as `load_model` reads them."""

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return next(chain(self.parameters(), self.buffers())).device

    @property
    def is_recordable(self) -> bool:
        """Whether a CUDA graph may take its passes: they depend on nothing but weights, a mask and the KV cache."""
        is_sharded = hasattr(self, "reshard")  # Under FSDP, each pass is a collective, a trial's too.
        return self.device.type == "cuda" and not is_sharded and self.takes_branches

    def token_tables(self) -> list[Any]:
        """Return the modules whose `weight` has a row for each token: the embeddings, and the head."""
        return [module for module in self.modules() if isinstance(module, nn.Embedding)]

    def extend_context(self, context: int) -> None:
        """Train on sequences of this length from now on."""
        self.training_length = context

    def fine_tuning_lr(self, lora: bool) -> float:
        """Return the default learning rate of a fine-tune, which is lower for a wider model."""
        width = self.head_weight().shape[1]
        at_width_128 = 0.005 if lora else 0.001
        return at_width_128 * (width / 128) ** -0.5

    def trained_weights(self) -> dict[str, Tensor]:
        """Return the live tensors that training changes: the buffers, and the parameters that are not frozen."""
        trained = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        return {
            name: tensor.detach()
            for name, tensor in self.state_dict(keep_vars=True).items()
            if name in trained or not isinstance(tensor, nn.Parameter)
        }

    def role(self, name: str, parameter: Tensor) -> str:
        """Say which learning rate a parameter gets: `matrix`, `embedding`, `head` or `vector`."""
        if parameter is self.head_weight():
            return "head"
        owner = self.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.Embedding):
            return "embedding"
        return "matrix" if parameter.ndim == 2 else "vector"

    def trainable_parts(self) -> dict[str, Tensor | Probed]:
        """Return all that training can change, by name: the parameters, and the parts with a rule of their own.

        `requires_grad_(False)` freezes either kind.
        """
        probed = {name: part for name, part in self.named_modules() if isinstance(part, Probed)}
        return {**dict(self.named_parameters()), **probed}

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw everything, including ternary weights and the balancing of experts."""
        for part in self.trainable_parts().values():
            part.requires_grad_(requires_grad)
        return self

    def statistics(self) -> dict[str, Tensor]:
        """Return scalars about the last step, for the log. Every step has the same keys."""
        return {}

    def sizes(self) -> dict[str, Any]:
        """Return the parameter and FLOP counts that a stage reports."""
        profile = self.profile
        sizes = {
            "parameters": profile.parameters,
            "non_embedding_parameters": profile.non_embedding_parameters,
            "flops_per_token": profile.flops_per_token(self.training_length),
        }
        if profile.active_parameters < profile.parameters or profile.expert_pass_flops:
            sizes["active_parameters"] = profile.active_parameters
        return sizes

    def flops_taken(self, statistics: Mapping[str, Any]) -> float:
        """Return the FLOPs per token of a step with these `statistics`, without the expert passes that it left out."""
        profile = self.profile
        passes = statistics.get("expert_passes") or profile.expert_passes  # Frozen experts do not count theirs.
        left_out = (profile.expert_passes - passes) * profile.expert_pass_flops
        return profile.flops_per_token(self.training_length) - left_out

    def logits(self, ids: Tensor) -> Tensor:
        """Return all logits for some token ids. lehr's own training and scoring never build these."""
        return self.batch_logits(Batch(ids, ids))

    def batch_logits(self, batch: Batch) -> Tensor:
        """Return all logits of a batch, [rows, length, vocabulary], with any packed examples kept apart."""
        return self.logits_of(self.hidden(batch))

    def logits_of(self, hidden: Tensor) -> Tensor:
        """Apply the head, and any soft cap, to hidden states."""
        logits = self._apply_head(hidden)
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def _apply_head(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.head_weight())

    def last_logits(self, hidden: Tensor, last: Tensor | None) -> Tensor:
        """Return the logits at one column of each row of hidden states: that in `last`, or else the final one."""
        return self.logits_of(hidden[:, -1] if last is None else hidden.take_along_dim(last[:, None, None], 1)[:, 0])

    def decode_in_bf16(self) -> None:
        """On a CPU, generate with the weights rounded to bf16 from now on, if that pays. Scores stay in fp32."""
        if self.device.type == "cpu" and decodes_in_bf16(self.profile.width, self.profile.parameters):
            head = self.token_tables()[-1].weight if self.cap is None else None
            self.decoding_weights = DecodingWeights(self.parameters(), head)

    def cached_values(self) -> int:
        """Return the most numbers that a cache holds for one token."""
        return 2 * max(1, len(self.layers())) * self.profile.width

    def forward(self, batch: Batch, per_token: bool = False) -> Tensor:
        """Return the summed loss in nats or, with `per_token` and no gradient, each position's."""
        hidden = self.hidden(batch).flatten(0, 1)
        targets = batch.targets.flatten()
        if batch.labelled is not None:
            hidden = hidden[batch.labelled]
            targets = targets[batch.labelled]
        head = self.head_weight()
        if self.cap is not None:  # The usual kernels have no soft cap.
            losses = loss.differentiable_losses(hidden, head, targets, self.cap, _CAPPED_ROWS)
            if not per_token:
                return losses.sum()
        elif per_token:
            losses = loss.token_losses(hidden, head, targets)
        elif batch.candidates is not None and batch.log_chances is not None:
            return loss.sampled_loss(hidden, head, targets, batch.candidates, batch.log_chances)
        else:
            return loss.summed_loss(hidden, head, targets)
        if batch.labelled is not None:  # The positions that were left out get a loss of 0.
            losses = losses.new_zeros(batch.targets.numel()).index_copy_(0, batch.labelled, losses)
        return losses.detach().view_as(batch.targets)
