"""Any causal model of transformers, as a `LanguageModel`.

Nothing here lists architectures. The model runs its own forward pass, which is cut short where it reaches its head.
What it does to the logits after that, and whether packed examples stay apart, are found by trying.
"""

import copy
import inspect
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from lehr.data.model_files import INDEX, OWN_4_BITS, SUBFOLDER, context_of, copy_processor, overflows_fp16
from lehr.disk import write_json
from lehr.errors import LehrError, missing_extra
from lehr.model.cache import Cache, State
from lehr.model.four_bit import float_weights, four_bit_layers, import_bitsandbytes, stored_tensors, values_of
from lehr.model.kernels.matmul import linear
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.lora import Lora, stack_names, stores_transposed
from lehr.model.measure import measure
from lehr.model.mixers.attention import packing_mask
from lehr.params.model import USUAL_LENGTH, Profile

try:
    import transformers

    from lehr.model.hf_kernels import OwnMask, decoding, use_fast_kernels
except ImportError:
    raise missing_extra("hf", "A model from the Hub or from transformers") from None


_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # By the model, and by transformers' version.
_GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = "model.safetensors"
_SHARD_BYTES = 500_000_000  # A shard is in memory while it is written.
_BIAS_COLUMNS = 8  # A head's bias is padded with zeros to this width, as fast matrix products want multiples of 8.


class _ReachedHead(Exception):
    """Carries the hidden states out of a forward pass, before any logits are built."""


def _stop_at_head(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    raise _ReachedHead(arguments[0])


class Pretrained(LanguageModel):
    """A transformers model. `folder` is where it came from."""

    def __init__(self, inner: Any, folder: Path | None = None, profile: Profile | None = None) -> None:
        """A model in 4 bits brings its `profile`, which only floats can show."""
        super().__init__()
        self.inner = inner.eval()
        self.folder = folder
        if not isinstance(inner.get_output_embeddings(), nn.Linear):
            raise LehrError(f"{type(inner).__name__} has no linear output head, so lehr cannot use it.")
        self.context = context_of(inner.config.to_dict())
        self.vocab_size = len(self.head.weight)
        self.accepted = set(inspect.signature(inner.forward).parameters)
        """The names of the arguments that its forward pass takes."""
        self.scale, self.cap = self._after_head()
        self.profile = profile or measure_pretrained(inner)
        self.training_length = min(self.context, USUAL_LENGTH)
        use_fast_kernels(inner)

    @property
    def head(self) -> nn.Linear:
        """The output layer."""
        return self.inner.get_output_embeddings()

    def head_weight(self) -> Tensor:
        """Return the head's matrix. A bias becomes a further column, which meets a 1 in the hidden states."""
        if self.head.bias is None:
            return self.head.weight
        bias_columns = F.pad(self.head.bias[:, None], (0, _BIAS_COLUMNS - 1))
        return torch.cat([self.head.weight, bias_columns], 1)

    def _apply_head(self, hidden: Tensor) -> Tensor:
        if self.head.bias is None:
            return super()._apply_head(hidden)
        # `head_weight` would copy the whole head, for each token that is generated.
        states, bias_columns = hidden.tensor_split([-_BIAS_COLUMNS], -1)
        return linear(states, self.head.weight) + bias_columns[..., :1] * self.head.bias

    def hidden(self, batch: Batch) -> Tensor:
        """Return what the head reads, times the model's scale of the logits."""
        # transformers sees packing in restarted positions only when it has neither a cache nor a mask.
        packing = {} if batch.positions is None else {"position_ids": batch.positions}
        if batch.has_branches:
            packing["attention_mask"] = packing_mask(packing["position_ids"])
        return self._hidden(batch.inputs, **packing)

    def _hidden(self, ids: Tensor, **options: Tensor) -> Tensor:
        try:
            with self.head.register_forward_pre_hook(_stop_at_head):
                self.inner(input_ids=ids, use_cache=False, **options)
        except _ReachedHead as reached:
            states = reached.args[0]
            if self.head.bias is not None:
                states = F.pad(states, (0, _BIAS_COLUMNS), value=1.0)
            return states if self.scale == 1 else states * self.scale
        raise AssertionError("_after_head has seen the model call its head")

    @cached_property
    def takes_branches(self) -> bool:  # type: ignore[override]
        """A mask of lehr's takes the place of all of the model's own, so that may have no window."""
        config = self.inner.config.get_text_config()
        has_window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        return self.isolates and self._takes_our_cache and not has_window

    def new_cache(self) -> Cache:
        """Return lehr's cache if the model can use it, and else one that holds the model's own."""
        return Cache(separable=self._takes_our_cache, takes_padding=self._takes_our_cache)

    def decode(self, ids: Tensor, cache: Cache, last: Tensor | None = None) -> Tensor:
        """Read ids into a cache, and return the logits that follow them."""
        positions, mask = cache.advance(len(ids), ids.shape[1], ids.device)
        if not cache.separable:
            return self._decode_by_own_cache(ids, cache.states[self.inner])
        # The model believes that it has no cache. It calls lehr's attention, which has the earlier keys and values.
        options = {"position_ids": positions.expand_as(ids)}
        # Without a mask, transformers inspects the positions on the host, which a CUDA graph cannot record.
        if mask is not None and self.takes_branches:
            options["attention_mask"] = mask
        reading = decoding.set((cache, mask))
        try:
            return self.last_logits(self._hidden(ids, **options), last)
        finally:
            decoding.reset(reading)

    def _decode_by_own_cache(self, ids: Tensor, state: State) -> Tensor:
        state["ids"] = torch.cat([state["ids"], ids], 1) if state else ids
        length = state["ids"].shape[1]
        switches_rope = length - ids.shape[1] <= self._short_rope_context < length
        if state.get("own") is None or (ids.shape[1] > 1 and not self.isolates) or switches_rope:
            # Start over: some models keep no state, and a recurrent one goes on only one token at a time.
            state["own"] = None
            ids = state["ids"]
        cache_name = next((name for name in _CACHE_NAMES if name in self.accepted), "")
        options: dict[str, Any] = {}
        if cache_name:
            options[cache_name] = state["own"]
        if "logits_to_keep" in self.accepted:
            options["logits_to_keep"] = 1
        output = self.inner(input_ids=ids, use_cache=True, **options)
        state["own"] = output.get(cache_name)
        return output.logits[:, -1]

    @cached_property
    def _short_rope_context(self) -> float:
        """The length beyond which LongRoPE, as in Phi, rotates all positions otherwise. Cached keys are then stale."""
        rope = getattr(self.inner.config.get_text_config(), "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf

    @cached_property
    def _takes_our_cache(self) -> bool:
        """Whether attention alone mixes the model's positions, so that its cache gives what a whole pass does."""
        config = self.inner.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ()
        if "position_ids" not in self.accepted or not set(kinds) <= {"full_attention", "sliding_attention"}:
            return False
        # These take their frequencies from the batch's longest row.
        ropes = str([getattr(module, "rope_type", None) for module in self.modules()])
        if "longrope" in ropes or "dynamic" in ropes:
            return False
        # The first ids are special tokens, after which bf16 alone changed SmolLM2's logits by a fifth.
        ids = (self.vocab_size // 100 + torch.arange(1, 5, device=self.head.weight.device)[None]) % self.vocab_size
        cache = Cache(separable=True, takes_padding=True)
        try:
            with self._on_trial():
                self.decode(ids[:, :-1], cache)
                found = self.decode(ids[:, -1:], cache).float()
                expected = self.last_logits(self.hidden(Batch(ids, ids)), None)
        except OwnMask:
            return False
        # A few tokens cannot show a window, so the layers must have named the one that the config has.
        has_window = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
        named_window = any(state["cached"].window for state in cache.states.values())
        if len(cache.states) != len(self.layers()) or named_window != has_window:
            return False
        return bool((found - expected).norm() <= max(1e-3, 8 * torch.finfo(expected.dtype).eps) * expected.norm())

    def cached_values(self) -> int:
        """Return the numbers that a cache holds for one token, which are fewer where heads share their keys."""
        config = self.inner.config.get_text_config()
        key_heads = getattr(config, "num_key_value_heads", None)
        share = key_heads / config.num_attention_heads if isinstance(key_heads, int) else 1
        return math.ceil(share * super().cached_values())

    @cached_property
    def isolates(self) -> bool:  # type: ignore[override]
        """Whether an example that is packed behind another comes out as it does alone, whatever the other is."""
        if "position_ids" not in self.accepted:
            return False
        # FSDP leaves the model on the host, where the CUDA kernels of other mixers cannot be tried.
        beside_a_gpu = self.head.weight.device.type == "cpu" and torch.cuda.is_available()
        if beside_a_gpu and _attention_layers(self.inner) < len(self.layers()):
            return False
        with self._on_trial():
            return self._packing_changes_nothing()

    @contextmanager
    def _on_trial(self) -> Iterator[None]:
        """The context of passes that are compared with each other, and so must have no dropout."""
        was_training = self.inner.training
        self.inner.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.inner.train(was_training)

    def _packing_changes_nothing(self) -> bool:
        """Compare an example's hidden states alone, behind another example, and behind a copy of itself."""
        length = 6
        ids = torch.arange(1, 2 * length + 1, device=self.head.weight.device)[None] % self.vocab_size
        positions = (ids - 1) % length
        example = ids[:, length:]
        twice = torch.cat([example, example], 1)
        behind_other = self.hidden(Batch(ids, ids, positions))[:, length:].float()
        behind_itself = self.hidden(Batch(twice, twice, positions))[:, length:].float()
        alone = self.hidden(Batch(example, example)).float()

        # Two passes of one shape round alike, so they must agree closely. One of another shape may round otherwise.
        leak = (behind_other - behind_itself).norm() / alone.norm()
        shift = (behind_other - alone).norm() / alone.norm()
        max_leak = 100 * torch.finfo(torch.float32).eps
        max_shift = max(1e-4, 4 * torch.finfo(self.head.weight.dtype).eps)
        return bool(leak <= max_leak and shift <= max_shift)

    def layers(self) -> Sequence[nn.Module]:
        """Return the blocks."""
        return list(blocks_of(self.inner))

    def token_tables(self) -> list[Any]:
        """Return the embeddings and the head."""
        return [self.inner.get_input_embeddings(), self.head]

    def extend_context(self, context: int) -> None:
        """Take longer sequences, unless the model looks its positions up in a table, as GPT-2 does."""
        tables = {module for module in self.modules() if isinstance(module, nn.Embedding)} - set(self.token_tables())
        # A few such tables have two rows before the first position's.
        if context > self.context and any(0 <= table.num_embeddings - self.context <= 2 for table in tables):
            raise LehrError(f"`context` is {context:,}, and the model has embeddings for {self.context:,} positions.")
        super().extend_context(context)

    def inject_adapters(self, names: list[str], lora: Lora) -> None:
        """Give the named projections peft's adapters, so that peft can load what is exported."""
        import_bitsandbytes()  # peft imports it too, and must not be the first to.
        try:
            from peft import LoraConfig, inject_adapter_in_model
        except ImportError:
            raise missing_extra("hf", "LoRA on a transformers model") from None

        stacks = set(stack_names(self))
        modules = [name.removeprefix("inner.") for name in names if name not in stacks]
        config = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,  # type: ignore[arg-type]
            target_modules=modules,
            target_parameters=[name.removeprefix("inner.") for name in names if name in stacks],
            fan_in_fan_out=stores_transposed(self),
        )
        inject_adapter_in_model(config, self.inner)
        # An expert's update is added to its weights, so it can have no dropout, and peft refuses a config with both.
        if lora.dropout:
            for name in modules:
                self.inner.get_submodule(name).lora_dropout["default"] = nn.Dropout(lora.dropout)
        use_fast_kernels(self.inner)

    def fine_tuning_lr(self, lora: bool) -> float:
        """Return the usual learning rate for a published model."""
        return 2e-4 if lora else 1e-5

    def role(self, name: str, parameter: Tensor) -> str:
        """Say which learning rate a parameter gets. With a bias, `head_weight` is not the parameter itself."""
        return "head" if parameter is self.head.weight else super().role(name, parameter)

    def save(self, folder: Path) -> None:
        """Write the weights in one file. transformers reads floats, and only lehr its 4-bit layers."""
        self.inner.config.dtype = self.head.weight.dtype
        if layers := list(four_bit_layers(self).values()):
            config = copy.copy(self.inner.config)
            config.quantization_config = {"quant_method": OWN_4_BITS, "kind": layers[0].kind}
            config.save_pretrained(folder)
            # transformers stops at a `weight` of the wrong shape. In place of a missing one, it would draw random ones.
            tensors = {name.replace(".packed", ".weight"): each for name, each in stored_tensors(self.inner).items()}
            save_file(tensors, folder / _WEIGHTS)
        else:
            self._save_pretrained(folder)
        self._copy_settings(folder)

    def save_as_floats(self, folder: Path, dtype: torch.dtype) -> None:
        """Write what transformers reads. A model in 4 bits goes a shard at a time, and any other is cast in place."""
        if not four_bit_layers(self):
            self.to(dtype).save(folder)
            return
        weights = float_weights(self.inner)
        sizes = {name: weight.shape.numel() * dtype.itemsize for name, weight in weights.items()}
        shards: dict[int, list[str]] = {}
        for name, end in zip(sizes, accumulate(sizes.values()), strict=True):
            shards.setdefault(end // _SHARD_BYTES, []).append(name)
        files: dict[str, str] = {}
        for number, names in enumerate(shards.values(), 1):
            file = _WEIGHTS if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            # transformers knows the names that the published model has for these. It clears the folder of shards.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                self._save_pretrained(Path(scratch), {name: values_of(weights[name]).to(dtype) for name in names})
                for written in Path(scratch).iterdir():
                    written.replace(folder / (file if written.name == _WEIGHTS else written.name))
            with safe_open(folder / file, "numpy") as shard:
                files |= dict.fromkeys(shard.keys(), file)
        if len(shards) > 1:
            write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files})
        self.inner.config.dtype = dtype
        self.inner.config.save_pretrained(folder)
        self._copy_settings(folder)

    def _save_pretrained(self, folder: Path, tensors: dict[str, Tensor] | None = None) -> None:
        # Many published generation configs hold settings that transformers reads but refuses to write. So it is given
        # an empty one, and the original file takes the place of what it wrote.
        generation = self.inner.generation_config
        self.inner.generation_config = transformers.GenerationConfig()
        self.inner.save_pretrained(folder, state_dict=tensors, max_shard_size="1000GB")
        self.inner.generation_config = generation
        (folder / _GENERATION_CONFIG).unlink(missing_ok=True)

    def _copy_settings(self, folder: Path) -> None:
        """Copy the generation config and the processor's files from where the model came from."""
        if self.folder is None:
            return
        if (self.folder / _GENERATION_CONFIG).exists():
            shutil.copyfile(self.folder / _GENERATION_CONFIG, folder / _GENERATION_CONFIG)
        copy_processor(self.folder / SUBFOLDER, folder / SUBFOLDER)

    @torch.no_grad()
    def _after_head(self) -> tuple[float, float | None]:
        """Find the scale and the soft cap that the model puts on its logits, by giving it known ones.

        A tiny logit shows the scale, which no cap bends, and a huge one the cap. The others check that this is all.
        """
        known = torch.tensor([2.0**-10, 2.0**40, 1.0, -8.0, 32.0], dtype=torch.float64)

        def replace(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            return F.pad(known, (0, output.shape[-1] - len(known))).expand(output.shape).clone()

        with self.head.register_forward_hook(replace):
            seen = self._logits_without_blocks()[0, -1, : len(known)].double()
        scale, scale_of_huge = (seen[:2] / known[:2]).tolist()
        cap = None
        expected = known * scale
        if not math.isclose(scale, scale_of_huge, rel_tol=1e-3):
            cap = float(seen[1])
            expected = cap * torch.tanh(expected / cap)
        if not torch.allclose(seen, expected, rtol=1e-4):
            raise LehrError(f"{type(self.inner).__name__} changes its logits by more than a scale and a soft cap.")
        return float(f"{scale:.8g}"), cap

    def _logits_without_blocks(self) -> Tensor:
        """Run a pass that skips the blocks. The model is still on the CPU, where a CUDA kernel would fail."""
        ids = torch.ones(1, 2, dtype=torch.long)
        blocks = blocks_of(self.inner)
        kept = list(blocks)
        del blocks[:]
        try:
            return self.inner(input_ids=ids, use_cache=False).logits
        except (IndexError, ValueError, UnboundLocalError):  # A few models look each block up by its number.
            pass
        finally:
            blocks.extend(kept)
        return self.inner(input_ids=ids, use_cache=False).logits


def blocks_of(inner: Any) -> nn.ModuleList:
    """Find the blocks: the list of modules with the most parameters.

    A vision tower's may have more, so the search starts in the module that holds the token embeddings.
    """
    embeddings = inner.get_input_embeddings()
    holders = [module for module in inner.modules() if embeddings in module.children()]
    for root in (*holders, inner):
        lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        if lists:
            return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))
    return nn.ModuleList()


def _attention_layers(inner: Any) -> int:
    """Count the blocks with softmax attention. A config that lists no kinds of layer has no others."""
    kinds = getattr(inner.config.get_text_config(), "layer_types", None)
    if not kinds:
        return len(blocks_of(inner))
    return sum("attention" in kind and "linear" not in kind for kind in kinds)


def measure_pretrained(inner: Any) -> Profile:
    """Return the profile of a transformers model, which may be on the meta device."""
    config, head = inner.config.get_text_config(), inner.get_output_embeddings().weight
    embeddings = {module.weight for module in inner.modules() if isinstance(module, nn.Embedding)}
    top_ks = [config.to_dict().get("num_experts_per_tok"), *(getattr(each, "top_k", None) for each in inner.modules())]
    top_k = next((each for each in top_ks if isinstance(each, int)), 0)
    profile = measure(inner, list(blocks_of(inner)), embeddings, head, top_k)

    flops_per_position = 0
    if hasattr(config, "num_attention_heads"):  # As in PaLM's appendix B.
        # All heads together are as wide as the model, or else as the input of the projection that follows them.
        projections = [each for name, each in blocks_of(inner).named_modules() if name.endswith("self_attn.o_proj")]
        channels = fmean([each.in_features for each in projections if isinstance(each, nn.Linear)] or [profile.width])
        flops_per_position = round(12 * channels * _attention_layers(inner))
    update = {"attention": ((flops_per_position, None),), "overflows_fp16": overflows_fp16(inner.config.to_dict())}
    return profile.model_copy(update=update | {"transformers": True})
