"""Trains litgpt's Llama on a token file, in litgpt's own environment, a few steps for each line of input.

The first argument is the job as JSON. Each line on standard input is a number of steps. Each answer is a
line of JSON. Waiting between slices is what lets the benchmark interleave the two sides.
"""

import json
import math
import sys
import time

import numpy as np
import torch
from litgpt import GPT, Config
from litgpt.utils import chunked_cross_entropy

job = json.loads(sys.argv[1])
context, rows, steps = job["context"], job["rows"], job["steps"]
torch.manual_seed(0)
torch.set_flush_denormal(True)
config = Config(
    block_size=context,
    vocab_size=job["vocab_size"],
    padded_vocab_size=job["vocab_size"],
    n_layer=job["layers"],
    n_embd=job["width"],
    n_head=job["heads"],
    intermediate_size=job["feed_forward"],
    rotary_percentage=1.0,
    parallel_residual=False,
    bias=False,
    norm_class_name="RMSNorm",
    mlp_class_name="LLaMAMLP",
)
model = GPT(config)
for name, parameter in model.named_parameters():  # As `litgpt pretrain` initialises.
    if parameter.ndim == 2:
        output = name.endswith(".proj.weight")
        std = 1 / math.sqrt(job["width"]) / job["layers"] if output else math.sqrt(0.4 / job["width"])
        torch.nn.init.normal_(parameter, std=std)
forward = torch.compile(model) if job["compile"] else model
optimizer = torch.optim.AdamW(model.parameters(), job["lr"], betas=(0.9, 0.95), weight_decay=0.1, fused=True)
tokens = torch.from_numpy(np.load(job["train"]).astype(np.int32))
order = torch.randperm((len(tokens) - 1) // context)


def backward(step):
    starts = order[torch.arange(step * rows, (step + 1) * rows) % len(order)] * context
    windows = tokens[starts[:, None] + torch.arange(context + 1)].long()
    chunked_cross_entropy(forward(windows[:, :-1].contiguous()), windows[:, 1:].contiguous()).backward()


started = time.perf_counter()
for _ in range(2):
    backward(0)
optimizer.zero_grad()
print(json.dumps({"compile_seconds": time.perf_counter() - started}), flush=True)
done = 0
for line in sys.stdin:
    started = time.perf_counter()
    for step in range(done, done + int(line)):
        for group in optimizer.param_groups:
            group["lr"] = job["lr"] * min((step + 1) / 20, 1, max(0, steps - step) / (0.65 * steps))
        backward(step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    done += int(line)
    print(json.dumps({"seconds": time.perf_counter() - started}), flush=True)
