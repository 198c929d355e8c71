"""Generation by SmolLM2-135M-Instruct, beside transformers at each of its settings. Run it on an idle machine.

answers   greedy answers of up to 48 tokens to 48 of GSM8K's questions, as an evaluation takes them
stream    one reply of 96 tokens, sampled as `lehr generate` does
"""

import json
import time
from itertools import product
from pathlib import Path

import torch
from common import parser, table
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import lehr
from lehr.evaluate.scorer import Ending, Scorer
from lehr.inference.generate import Sampler, generate
from lehr.model.devices import has_bf16
from lehr.train.ranks import Ranks, tune_cpu

PROMPTS, ANSWER_TOKENS, STREAM_TOKENS = 48, 48, 96
SAMPLING = {"temperature": 0.8, "top_p": 0.95}


def their_models(folder, dtypes):
    for dtype, attention in product(dtypes, ("sdpa", "eager")):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
        yield f"transformers, {str(dtype).removeprefix('torch.')}, {attention}", model


def race(sides, rounds):
    """Each side's best seconds and its result. The sides take turns, so all feel the same changes in the machine."""
    seconds, results = dict.fromkeys(sides, float("inf")), {}
    for _, (name, side) in product(range(rounds), sides.items()):
        started = time.perf_counter()
        results[name] = side()
        seconds[name] = min(seconds[name], time.perf_counter() - started)
    return seconds, results


def answers(folder, prompts, rounds):
    tokenizer, speaker = AutoTokenizer.from_pretrained(folder, padding_side="left"), lehr.load(folder, "cpu")
    prompts = sorted(prompts, key=len)

    def theirs(model, rows):
        texts = []
        for start in range(0, len(prompts), rows):
            batch = tokenizer.pad({"input_ids": prompts[start : start + rows]}, return_tensors="pt")
            ids = model.generate(**batch, max_new_tokens=ANSWER_TOKENS, do_sample=False)
            texts += tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
        return texts

    scorer = Scorer(speaker.model, speaker.tokenizer, Ranks(), speaker.model.context)
    sides = {"lehr": lambda: scorer.answers(prompts, Ending(ANSWER_TOKENS, [tokenizer.eos_token_id], []))[0]}
    # Where bf16 is emulated, a batch takes minutes.
    dtypes = [torch.float32, torch.bfloat16] if has_bf16(torch.device("cpu")) else [torch.float32]
    for (name, model), rows in product(their_models(folder, dtypes), (PROMPTS, PROMPTS // 2)):
        sides[f"{name}, {rows} at once"] = lambda model=model, rows=rows: theirs(model, rows)
    seconds, texts = race(sides, rounds)
    best = min(taken for name, taken in seconds.items() if name != "lehr")
    same = {name: sum(map(str.__eq__, texts[name], texts["lehr"])) for name in sides}
    rows = [[name, f"{taken:.1f}", f"{best / taken:.2f}", same[name]] for name, taken in seconds.items()]
    table(["answers", "seconds", "× transformers' best", "the same as lehr's"], rows)


def stream(folder, prompt, rounds):
    ours = lehr.load(folder, "cpu").model
    sides = {"lehr": lambda: list(generate(ours, prompt, STREAM_TOKENS, sampler=Sampler(**SAMPLING)))}
    options = SAMPLING | {"do_sample": True, "min_new_tokens": STREAM_TOKENS, "max_new_tokens": STREAM_TOKENS}
    for name, model in their_models(folder, [torch.float32, torch.bfloat16, torch.float16]):
        sides[name] = lambda model=model: model.generate(torch.tensor([prompt]), **options)
    seconds, _ = race(sides, rounds)
    best = min(taken for name, taken in seconds.items() if name != "lehr")
    rows = [[name, f"{STREAM_TOKENS / taken:.1f}", f"{best / taken:.2f}"] for name, taken in seconds.items()]
    table(["one stream", "tokens/s", "× transformers' best"], rows)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="*", default=["answers", "stream"])
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--rounds", type=int, default=2)
    arguments = flags.parse_args()
    tune_cpu(torch.get_num_threads())  # As in a stage. It serves both sides.
    folder = snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    lines = Path(arguments.data, "gsm8k/train.jsonl").read_text(encoding="utf-8").splitlines()[:PROMPTS]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    prompts = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    if "answers" in arguments.parts:
        answers(folder, prompts, arguments.rounds)
    if "stream" in arguments.parts:
        stream(folder, prompts[0], arguments.rounds)
