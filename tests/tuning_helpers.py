"""Tiny models for the tests of fine-tuning and export."""

import importlib

import torch
from helpers import stories

from lehr.data.tokens.tokenizer import Tokenizer, train_bpe
from lehr.model.lora import adapters
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.runner import context_of
from lehr.train.log import read_rows
from lehr.train.step import Stepper

_SMALL = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
_SMALL |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
_ATTENTION |= {"max_position_embeddings": 128}
ARCHITECTURES = {
    "llama": _ATTENTION | {"tie_word_embeddings": True},
    "gpt2": {"n_head": 4, "n_positions": 128},
    "gemma2": _ATTENTION | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 4},
    "phi": _ATTENTION,  # Its head has a bias.
    "mixtral": _ATTENTION | {"num_local_experts": 4},
    # Beside its stacks of experts, it has a shared expert, whose projections have the same names.
    "qwen2_moe": _ATTENTION
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 16},
    "gpt_oss": _ATTENTION | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},  # Transposed stacks.
    "mamba": {"state_size": 4},
    "granitemoehybrid": _ATTENTION
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0}
    | {"shared_intermediate_size": 48, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
    | {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "tie_word_embeddings": True},
}
REWARDS = """
from lehr import plugin

@plugin.reward
def letters(reply, record, letter="e"):
    return reply.count(letter) + len(reply) / 100

@plugin.reward
def broken(reply, record):
    return None

@plugin.reward
def by_field(reply, record):
    return record["bonus"] * len(reply)
"""


def tiny_pretrained(kind, model_type=None, **changes):
    """A transformers model with seeded random weights. A `model_type` takes the sizes of `kind`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type or kind, **_SMALL | ARCHITECTURES[kind] | changes)
    model = AutoModelForCausalLM.from_config(config)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model.eval()


def save_tokenizer(folder):
    """A BPE of 320 entries."""
    folder.mkdir(parents=True, exist_ok=True)
    train_bpe(stories(50), 320, folder)
    return Tokenizer(folder)


def tiny_native(vocab_size=320, **shape):
    """lehr's transformer with seeded random weights, none of them at the zeros and ones that hide mistakes."""
    torch.manual_seed(0)
    model = Transformer(Shape(**{"layers": 2, "width": 32, "heads": 4, "context": 128} | shape), vocab_size)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.2)
    return model.eval()


def tiny_model(kind):
    """A `LanguageModel`: `lehr`, `lehr-tied`, or one of ARCHITECTURES."""
    if kind.startswith("lehr"):
        return tiny_native(kv_heads=2, tied_embeddings=kind == "lehr-tied")
    from lehr.model.hf import Pretrained

    return Pretrained(tiny_pretrained(kind)).eval()


def with_base(sandbox, kind="lehr", **sft):
    """Make a project that fine-tunes a tiny model in a folder as `tuned`, and pretrains nothing."""
    save_tokenizer(sandbox.root / "base")
    tiny_model(kind).save(sandbox.root / "base")
    tuned = {"from": "base", "pairs": "data/pairs.jsonl"} | sft
    nothing = dict.fromkeys(("sources", "tokenizers", "defaults", "runs"))
    return sandbox.set(**nothing, pretrained={"base": {"from": "base"}}, sft={"tuned": tuned})


def with_four_bits(sandbox, kind="llama", **sft):
    """As `with_base`, under `quantize: nf4`, with a model whose rows are whole blocks of 64 weights."""
    with_base(sandbox, kind, **{"quantize": "nf4"} | sft)
    sizes = {"hidden_size": 64} | ({} if kind == "gpt2" else {"intermediate_size": 128})
    tiny_pretrained(kind, **sizes, initializer_range=0.1).save_pretrained(sandbox.root / "base")
    return sandbox


def shake_adapters(model):
    """Give adapters the kind of weights that training would."""
    for _, up in adapters(model).values():
        torch.nn.init.normal_(up, std=0.05)


def steps_taken(monkeypatch):
    """Return a list that gets the number of each step that is trained from here on."""
    taken, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self, at, *rest: taken.append(at) or step(self, at, *rest))
    return taken


def run_on(ranks, sandbox, name):
    """For `on_ranks`: run a planned model's stage without torchrun. Returns its facts, its losses and its folder."""
    context = context_of(sandbox.project, f"models/{name}")
    context.joined = ranks
    context.out.mkdir(parents=True, exist_ok=True)
    facts = importlib.import_module(KINDS[context.spec.kind].module).run(context)
    assert facts["runtime"]["ranks"] == ranks.size
    losses = [row["loss"] for row in read_rows(context.out / "train.jsonl")] if ranks.leader else None
    return facts, losses, context.out


def train_on(ranks, sandbox, name):
    """As `run_on`, without the facts."""
    return run_on(ranks, sandbox, name)[1:]
