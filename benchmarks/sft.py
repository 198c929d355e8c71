"""Fine-tuning: its speed against TRL, its losses against a plain loop, and its memory on a long prompt.

    python benchmarks/sft.py speed [--trl PYTHON]   SmolLM2-135M with LoRA on GSM8K, against TRL's SFTTrainer
    python benchmarks/sft.py loop                   the same job, against a bare transformers + peft loop
    python benchmarks/sft.py agreement              the same job, against transformers + peft on the same batches
    python benchmarks/sft.py qlora                  SmolLM2-1.7B in 4 bits, against peft's QLoRA, and its memory
    python benchmarks/sft.py memory                 a 32,000-token prompt under a vocabulary of 100,000

Each prints a Markdown table, and fails if its target is missed. All run on the CPU.
"""

import json
import math
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from workers import child, serve, write_rows

RANK, BATCH, LR = 16, 16, 2e-4
# What decides TRL's speed. Its defaults of gradient checkpointing and bf16 are off unless named here.
TRL_SETTINGS = {
    "1 example a pass": {"per_device_train_batch_size": 1},
    "4 a pass, by length": {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"},
    "16 a pass": {"per_device_train_batch_size": 16},
    "4 a pass, padding-free": {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
    "packed in rows of 512": {"per_device_train_batch_size": 2, "packing": True, "max_length": 512},
}


def gsm8k(data, count):
    file = next(Path(data, "gsm8k").glob("train*.jsonl"), None) or sys.exit(f"no gsm8k/train.jsonl in {data}")
    rows = map(json.loads, file.read_text(encoding="utf-8").splitlines()[:count])
    return [{"prompt": f"Q: {row['question']}\nA:", "completion": f" {row['answer']}"} for row in rows]


def lehr_worker(folder, model, runtime, settings):
    """The real stages, in a project that has just them."""
    from lehr.pipeline.engines import plan_for_dvc
    from lehr.pipeline.project import Project
    from lehr.pipeline.runner import run_stage

    os.chdir(folder)
    tuned = {"from": "base", "pairs": "train.jsonl", "rank": RANK, "batch_examples": BATCH, "lr": LR}
    tuned |= {"epochs": 1, "replay": 0} | settings  # The work that the peers do.
    params = {"runtime": runtime, "pretrained": {"base": {"from": model}}, "sft": {"tuned": tuned}}
    Path("params.yaml").write_text(json.dumps(params))
    shutil.rmtree("results", ignore_errors=True)  # With a fresh store too, or a second run would be cached.
    with tempfile.TemporaryDirectory(dir=folder) as store:
        project = Project(Path(folder), Path(store))
        plan_for_dvc(project)
        for stage in ("models/base", "models/tuned"):
            run_stage(project, stage)
    facts = json.loads(Path("results/models/tuned/manifest.json").read_text())["facts"]
    rows = Path("results/models/tuned/train.jsonl").read_text().splitlines()
    return facts | {"losses": [json.loads(row)["loss"] for row in rows]}


def trl_worker(folder, model, threads, settings):
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback

    class Clock(TrainerCallback):
        """From the start of the first step to the end of the last, as lehr counts."""

        start = None

        def on_step_begin(self, *arguments, **options):
            self.start = self.start or time.perf_counter()

        def on_step_end(self, *arguments, **options):
            self.seconds = time.perf_counter() - self.start

    torch.set_num_threads(threads)
    rows = [json.loads(line) for line in Path(folder, "train.jsonl").read_text(encoding="utf-8").splitlines()]
    a_pass = settings["per_device_train_batch_size"] * (3 if settings.get("packing") else 1)  # Examples, roughly.
    common = {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "num_train_epochs": 1}
    common |= {"learning_rate": LR, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    common |= {"gradient_accumulation_steps": math.ceil(BATCH / a_pass), "output_dir": f"{folder}/trl"}
    trl.SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16 if settings.get("bf16") else torch.float32),
        trl.SFTConfig(**common | settings),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        callbacks=[clock := Clock()],
    ).train()
    return {"seconds": clock.seconds, "version": trl.__version__}


def plain_worker(folder, model, threads, batch=BATCH, four_bit=False):
    """One example a pass, transformers' own loss, and torch's AdamW. Only the order of examples is lehr's."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    from lehr.data.hashing import permutation
    from lehr.model.four_bit import import_bitsandbytes

    torch.set_num_threads(threads)
    loading = {"dtype": torch.float32}
    if four_bit:
        import_bitsandbytes()  # Or transformers' import of it would fetch a kernel.
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
        loading["quantization_config"] = nf4
    tokenizer = AutoTokenizer.from_pretrained(model)
    # Outside training mode, bitsandbytes repacks its weights on some CPUs, and they then pass no gradient on.
    network = AutoModelForCausalLM.from_pretrained(model, **loading).train(four_bit)
    torch.manual_seed(0)
    network = get_peft_model(network, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))

    def read(name):
        rows = map(json.loads, Path(folder, name).read_text(encoding="utf-8").splitlines())
        pairs = (tokenizer([row["prompt"], row["completion"]], add_special_tokens=False).input_ids for row in rows)
        return [(prompt, [*completion, tokenizer.eos_token_id]) for prompt, completion in pairs]

    def mean_loss(pairs):
        total, count = 0.0, sum(len(completion) for _, completion in pairs)
        for prompt, completion in pairs:
            ids, labels = torch.tensor([[prompt + completion], [[-100] * len(prompt) + completion]])
            loss = network(input_ids=ids, labels=labels).loss * len(completion) / count
            total += loss.item()
            if loss.requires_grad:
                loss.backward()
        return total

    training, held_out, losses = read("train.jsonl"), read("held_out.jsonl"), []
    order, steps = permutation(len(training), 0, 0).tolist(), math.ceil(len(training) / batch)
    warmup = max(1, round(0.03 * steps))
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), weight_decay=0)
    before = torch.no_grad()(mean_loss)(held_out)
    for step in range(steps):
        cosine = 0.5 * (1 + math.cos(math.pi * max(0, step - warmup) / max(1, steps - warmup)))
        optimizer.param_groups[0]["lr"] = LR * min(1, (step + 1) / warmup) * (0.1 + 0.9 * cosine)
        losses.append(mean_loss([training[index] for index in order[step * batch : (step + 1) * batch]]))
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": losses, "completion_loss": {"before": before, "after": torch.no_grad()(mean_loss)(held_out)}}


def bare_lora(model, threads, dtype, attention):
    """The tokenizer, the model and the optimiser of a bare loop. Even the adapters are in `dtype`."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation=attention)
    adapters = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    network = get_peft_model(network, adapters, autocast_adapter_dtype=False).train()
    optimizer = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], LR, fused=True)
    return AutoTokenizer.from_pretrained(model), network, optimizer


def loop_worker(folder, model, threads, dtype, attention, rows):
    """The seconds of an epoch with nothing but the passes and the optimiser. A pass has examples of like length."""
    import torch

    tokenizer, network, optimizer = bare_lora(model, threads, dtype, attention)
    examples = []
    for row in map(json.loads, Path(folder, "train.jsonl").read_text(encoding="utf-8").splitlines()):
        prompt, completion = tokenizer([row["prompt"], row["completion"] + tokenizer.eos_token]).input_ids
        examples.append(torch.tensor([prompt + completion, [-100] * len(prompt) + completion]).T)

    started = time.perf_counter()
    for first in range(0, len(examples), BATCH):
        batch = sorted(examples[first : first + BATCH], key=len)
        for start in range(0, len(batch), rows):
            ids, labels = torch.nn.utils.rnn.pad_sequence(batch[start : start + rows], True, -100).unbind(2)
            network(input_ids=ids.clamp(min=0), labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - started


def long_model_worker(folder, kind):
    """A model of 4 layers and width 128 with random weights. Its tokenizer makes a token of each byte."""
    import torch

    from lehr.data.tokens.tokenizer import save_bytes_tokenizer
    from lehr.model.transformer import Transformer
    from lehr.params.model import Shape

    Path(folder).mkdir()
    if kind == "lehr":
        model = Transformer(Shape(layers=4, width=128, context=32_768), 100_000)
        for parameter in model.blocks.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
        model.save(Path(folder))
    else:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=100_000, max_position_embeddings=32_768, **sizes)
        LlamaForCausalLM(config).save_pretrained(folder)
    save_bytes_tokenizer(Path(folder))


def speed(options, folder):
    """Each of TRL's settings runs once. Its best and lehr then run again, and each keeps its better time."""
    import torch
    from common import peer_python

    from lehr.train.precision import has_bf16

    write_rows(folder / "train.jsonl", gsm8k(options.data, options.examples or 32))
    python, best, tokens = options.trl or peer_python("trl", "trl", "peft"), {}, 0
    print("| precision | trainer | settings | tokens a second |\n| --- | --- | --- | ---: |")
    for precision in ("fp32", "bf16") if has_bf16(torch.device("cpu")) else ("fp32",):

        def ours(precision=precision):
            runtime = {"threads": options.threads, "precision": precision}
            return child(sys.executable, __file__, "lehr", str(folder), options.model, runtime, {"validation": 0})[0]

        def theirs(name, precision=precision):
            settings = TRL_SETTINGS[name] | {"bf16": precision == "bf16"}
            return child(python, __file__, "trl", str(folder), options.model, options.threads, settings)[0]

        first, runs = ours(), {name: theirs(name) for name in TRL_SETTINGS}
        fastest, tokens = min(runs, key=lambda name: runs[name]["seconds"]), first["own_tokens"]
        runs[fastest] = min(runs[fastest], theirs(fastest), key=lambda run: run["seconds"])
        best[precision] = (
            tokens / min(first["train_seconds"], ours()["train_seconds"]),
            tokens / runs[fastest]["seconds"],
        )
        print(f"| {precision} | lehr | defaults | {best[precision][0]:,.0f} |")
        for name, run in runs.items():
            print(f"| {precision} | TRL {run['version']} | {name} | {tokens / run['seconds']:,.0f} |", flush=True)
    ratio = max(ours for ours, _ in best.values()) / max(theirs for _, theirs in best.values())
    each = ", ".join(f"{ours / theirs:.2f}× in {precision}" for precision, (ours, theirs) in best.items())
    print(f"\n{tokens:,} tokens on {options.threads} threads: {each}. Best against best: {ratio:.2f}× (target: 1.2×).")
    return ratio >= 1.2


def against_a_loop(ours, theirs, settings):
    """lehr's defaults take turns with each setting of a bare loop, and keep their better time of two.

    `ours` returns seconds and tokens, and `theirs` the seconds for a precision, an attention and the rows of a pass.
    """
    import torch

    from lehr.hardware import HUGE_PAGES
    from lehr.model.devices import has_bf16

    os.environ.setdefault(*HUGE_PAGES)  # As for a stage. It serves both sides.
    dtype, seconds = "bfloat16" if has_bf16(torch.device("cpu")) else "float32", {"lehr": math.inf}
    for attention in ("sdpa", "eager"):
        taken, tokens = ours()
        seconds["lehr"] = min(seconds["lehr"], taken)
        for rows in settings:
            seconds[f"transformers, {dtype}, {attention}, {rows} a pass"] = theirs(dtype, attention, rows)
    print("| trainer | tokens a second |\n| --- | ---: |")
    for name, taken in seconds.items():
        print(f"| {name} | {tokens / taken:,.0f} |")
    ratio = min(taken for name, taken in seconds.items() if name != "lehr") / seconds["lehr"]
    print(f"\nlehr is {ratio:.2f} times as fast as the best (target: 1.25).")
    return ratio >= 1.25


def loop(options, folder):
    write_rows(folder / "train.jsonl", gsm8k(options.data, options.examples or 64))
    job = (str(folder), options.model)

    def ours():
        facts, _ = child(sys.executable, __file__, "lehr", *job, {"threads": options.threads}, {"validation": 0})
        return facts["train_seconds"], facts["own_tokens"]

    def theirs(*setting):
        return child(sys.executable, __file__, "loop", *job, options.threads, *setting)[0]

    return against_a_loop(ours, theirs, (1, 4))


def agreement(options, folder):
    count = options.examples or 200
    rows = gsm8k(options.data, count + count // 5)
    write_rows(folder / "train.jsonl", rows[:count])
    write_rows(folder / "held_out.jsonl", rows[count:])
    runtime, settings = {"threads": options.threads, "precision": "fp32"}, {"validation": "held_out.jsonl"}
    ours, _ = child(sys.executable, __file__, "lehr", str(folder), options.model, runtime, settings)
    theirs, _ = child(sys.executable, __file__, "plain", str(folder), options.model, options.threads)
    return losses_agree(ours, theirs)


def losses_agree(ours, theirs):
    pairs = {f"step {step}": pair for step, pair in enumerate(zip(ours["losses"], theirs["losses"], strict=True), 1)}
    for when in ("before", "after"):
        pairs[f"held out, {when}"] = ours["completion_loss"][when], theirs["completion_loss"][when]
    gaps = {name: abs(mine / plain - 1) for name, (mine, plain) in pairs.items()}
    print("| loss | lehr | transformers + peft | gap |\n| --- | ---: | ---: | ---: |")
    for name, (mine, plain) in pairs.items():
        print(f"| {name} | {mine:.5f} | {plain:.5f} | {gaps[name]:.4%} |")
    print(f"\nThe largest gap is {max(gaps.values()):.4%} (target: 1%).")
    return max(gaps.values()) <= 0.01 and ours["completion_loss"]["after"] < ours["completion_loss"]["before"]


def stage_worker(folder, stage):
    from lehr.pipeline.project import Project
    from lehr.pipeline.runner import run_stage

    os.chdir(folder)
    run_stage(Project.here(), stage)


def qlora(options, folder):
    from common import project, table

    count, batch = options.examples or 12, 2
    rows = gsm8k(options.data, count + count // 2)
    write_rows(folder / "train.jsonl", rows[:count])
    write_rows(folder / "held_out.jsonl", rows[count:])
    tuned = {"from": "base", "quantize": "nf4", "pairs": "train.jsonl", "validation": "held_out.jsonl", "replies": 0}
    tuned |= {"rank": RANK, "batch_examples": batch, "lr": LR, "epochs": 1, "chat": False, "bos": False, "replay": 0}
    params = {
        "runtime": {"threads": options.threads},
        "pretrained": {"base": {"from": options.model}},
        "sft": {"tuned": tuned},
        "exports": {"tuned": {"from": "tuned", "formats": ["hf", "gguf"], "dtype": "bf16"}},
        "report": {"sample_tokens": 2},
    }
    results = project(folder, params).results
    stages = ("models/base", "models/tuned", "evals/tuned", "exports/tuned")
    peaks = {stage: child(sys.executable, __file__, "stage", str(folder), stage)[1] for stage in stages}
    table(("stage", "peak resident memory"), [(stage, f"{peak / 1e9:.2f} GB") for stage, peak in peaks.items()])
    ours = json.loads((results / "models/tuned/manifest.json").read_text())["facts"]
    log = (results / "models/tuned/train.jsonl").read_text()
    ours["losses"] = [json.loads(row)["loss"] for row in log.splitlines()]
    theirs, peak = child(sys.executable, __file__, "plain", str(folder), options.model, options.threads, batch, True)
    print(f"transformers + peft peaks at {peak / 1e9:.2f} GB. The target for each stage is 3 GB.\n")
    return losses_agree(ours, theirs) and max(peaks.values()) < 3e9


def memory(options, folder):
    prompt = ("The quick brown fox jumps over the lazy dog. " * options.tokens)[: options.tokens]
    write_rows(folder / "train.jsonl", [{"prompt": prompt, "completion": " A fox."}])
    print("| model | tokens | peak memory of the process |\n| --- | ---: | ---: |")
    peaks = []
    for kind in ("lehr", "Llama"):
        child(sys.executable, __file__, "long_model", str(folder / kind), kind)
        facts, peak = child(
            sys.executable, __file__, "lehr", str(folder), kind, {"threads": options.threads}, {"validation": 0}
        )
        peaks.append(peak)
        print(f"| {kind} | {facts['own_tokens']:,} | {peak / 1e9:.2f} GB |", flush=True)
    print(f"\nAll logits would take {options.tokens * 100_000 * 4 / 1e9:.1f} GB (target: under 4 GB).")
    return max(peaks) < 4e9


def main():
    workers = {"lehr": lehr_worker, "trl": trl_worker, "plain": plain_worker, "loop": loop_worker}
    serve(workers | {"long_model": long_model_worker, "stage": stage_worker})
    from common import parser  # Only here: it imports lehr, which TRL's environment lacks.

    flags = parser(__doc__)
    flags.add_argument("check", choices=["speed", "loop", "agreement", "qlora", "memory"])
    flags.add_argument("--model", help="SmolLM2-135M, or for qlora SmolLM2-1.7B-Instruct")
    flags.add_argument("--examples", type=int, help="training examples: 32 for speed, 200 for agreement")
    flags.add_argument("--tokens", type=int, default=32_000, help="the long prompt's tokens")
    flags.add_argument("--threads", type=int, default=os.cpu_count())
    flags.add_argument("--trl", help="the python of an environment with TRL; by default one is made in .peers/")
    options = flags.parse_args()
    options.model = options.model or f"HuggingFaceTB/SmolLM2-{'1.7B-Instruct' if options.check == 'qlora' else '135M'}"
    with tempfile.TemporaryDirectory() as folder:
        return sys.exit(0 if globals()[options.check](options, Path(folder)) else "The target is missed.")


if __name__ == "__main__":
    main()
