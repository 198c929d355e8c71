"""Tiny models for the tests of fine-tuning and export."""

import torch

_SMALL = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
_SMALL |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
_ATTENTION |= {"max_position_embeddings": 128}
ARCHITECTURES = {
    "llama": _ATTENTION | {"tie_word_embeddings": True},
    "gpt2": {"n_head": 4, "n_positions": 128},
    "gemma2": _ATTENTION | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 4},
    "phi": _ATTENTION,  # Its head has a bias.
    "mamba": {"state_size": 4},
    "granitemoehybrid": _ATTENTION
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0}
    | {"shared_intermediate_size": 48, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
    | {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "tie_word_embeddings": True},
}


def tiny_pretrained(kind, **changes):
    """A transformers model with seeded random weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SMALL | ARCHITECTURES[kind] | changes))
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model.eval()
