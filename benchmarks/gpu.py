"""Fine-tuning and generation on an NVIDIA GPU, beside transformers and peft. `lehr gpu-check` times pretraining.

Only the model's config and tokenizer are read. Its weights are random, which changes no time, and makes every reply as
long as it may be.
"""

import os
import shutil
import tempfile
import time
from itertools import product
from pathlib import Path

import sft
import torch
from common import header, parser, row
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workers import write_rows

import lehr
from lehr.inference.generate import Completion, Sampler, complete
from lehr.model.devices import varying_shapes

SHAPES = {
    "135M": {},
    "1.7B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    | {"num_attention_heads": 32, "num_key_value_heads": 32},
}
NEW_TOKENS, SAMPLING = 128, {"temperature": 0.8, "top_p": 0.95}


def seconds(function):
    torch.cuda.synchronize()
    started = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def lora(size, examples):
    """lehr's whole epoch with its defaults, which includes recording its graphs. The bare loop is timed once warm."""
    write_rows(Path("train.jsonl"), examples)
    facts = sft.lehr_worker(os.getcwd(), "base", {}, {"validation": 0, "chat": False})
    row(size, "LoRA, tokens/s", "lehr", f"{facts['own_tokens'] / facts['train_seconds']:,.0f}")

    tokenizer, network, _ = sft.bare_lora("base", 8, "bfloat16", "sdpa")
    trained = [each for each in network.cuda().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, sft.LR, fused=True)
    ids = [
        torch.tensor(tokenizer(each["prompt"] + each["completion"]).input_ids) for each in examples[: 20 * sft.BATCH]
    ]

    def train(ids):
        for first in range(0, len(ids), sft.BATCH):
            labels = torch.nn.utils.rnn.pad_sequence(ids[first : first + sft.BATCH], True, -100).cuda()
            network(input_ids=labels.clamp(min=0), labels=labels, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    train(ids[: 2 * sft.BATCH])
    row(size, "LoRA, tokens/s", "peft", f"{sum(map(len, ids)) / seconds(lambda: train(ids)):,.0f}")


def generation(size, examples, caches):
    """With a static cache, transformers compiles the model for each new shape, and records a graph too."""
    tokenizer = AutoTokenizer.from_pretrained("base", padding_side="left")
    ours = lehr.load("base", "cuda").model
    theirs = AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16).cuda()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def write(side, prompts):
        if side == "lehr":
            return complete(ours, [Completion(each, NEW_TOKENS) for each in prompts], sampler=Sampler(**SAMPLING))
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to("cuda")
        return theirs.generate(**batch, **lengths, **SAMPLING, do_sample=True, cache_implementation=side)

    for rows, side in product((1, 48), ("lehr", *caches)):
        prompts = tokenizer([each["prompt"] for each in examples[:rows]]).input_ids
        first, second = (seconds(lambda side=side, prompts=prompts: write(side, prompts)) for _ in range(2))
        name = side if side == "lehr" else f"transformers, {side} cache"
        row(size, f"{rows} × {NEW_TOKENS} tokens, seconds", name, f"{second:.2f}, and {first:.1f} the first time")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("sizes", nargs="*", default=list(SHAPES))
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or an absolute path")
    flags.add_argument("--examples", type=int, default=4096)
    flags.add_argument("--caches", nargs="*", default=["dynamic", "static"], help="those of transformers")
    options = flags.parse_args()
    examples = sft.gsm8k(options.data, options.examples)
    header("shape", "work", "by", "figure")
    with tempfile.TemporaryDirectory() as folder, varying_shapes():  # Or cuDNN would slow transformers down.
        os.chdir(folder)
        for size in options.sizes:
            shutil.rmtree("base", ignore_errors=True)
            AutoTokenizer.from_pretrained(options.model).save_pretrained("base")
            with torch.device("cuda"):
                config = AutoConfig.from_pretrained(options.model, **SHAPES[size])
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("base")
            lora(size, examples)
            generation(size, examples, options.caches)
