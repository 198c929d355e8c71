"""DPO with LoRA on SmolLM2-135M-Instruct, against TRL's DPOTrainer on the same batches of PandaLM's pairs.

Prints each side's speed, peak memory and losses, and fails if a target is missed. Both sides' times include the work
on the reference model. It runs on the CPU, in fp32. With --loop, it times lehr's defaults against a bare transformers +
peft loop at its best precision.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from sft import against_a_loop, bare_lora
from workers import child, serve, write_rows

RANK, BATCH, BETA = 16, 4, 0.1
LR = 1e-3  # It is high, so that the losses move far enough in a few steps to show a disagreement.
# What decides TRL's speed and memory. Its defaults of gradient checkpointing and bf16 are off unless named here.
TRL_SETTINGS = {
    "1 pair a pass": {"per_device_train_batch_size": 1},
}
SLOWER_SETTINGS = {
    "1 a pass, reference first": {"per_device_train_batch_size": 1, "precompute_ref_log_probs": True},
    "4 a pass": {"per_device_train_batch_size": 4},
    "1 a pass, checkpointing": {"per_device_train_batch_size": 1, "gradient_checkpointing": True},
}


def conversations(data, count):
    """Pairs from all over the file, in which neighbours share their prompt."""
    lines = Path(data, "preferences/pandalm.jsonl").read_text(encoding="utf-8").splitlines()
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = map(json.loads, lines[:: len(lines) // count][:count])
    return [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in rows]


def lehr_worker(folder, model, threads, precision="fp32"):
    from lehr.pipeline.engines import plan_for_dvc
    from lehr.pipeline.project import Project
    from lehr.pipeline.runner import run_stage

    os.chdir(folder)
    shutil.rmtree("results", ignore_errors=True)
    liked = {"from": "base", "pairs": "pairs.jsonl", "rank": RANK, "batch_examples": BATCH, "lr": LR, "beta": BETA}
    liked |= {"validation": 0, "warmup": 0, "floor": 1}
    runtime = {"threads": threads, "precision": precision}
    params = {"runtime": runtime, "pretrained": {"base": {"from": model}}, "dpo": {"liked": liked}}
    Path("params.yaml").write_text(json.dumps(params))
    project = Project(Path(folder), Path(tempfile.mkdtemp(dir=folder)))  # A fresh store, or a second run is cached.
    plan_for_dvc(project)
    for stage in ("models/base", "models/liked"):
        run_stage(project, stage)
    facts = json.loads(Path("results/models/liked/manifest.json").read_text())["facts"]
    rows = map(json.loads, Path("results/models/liked/train.jsonl").read_text().splitlines())
    seconds = facts["train_seconds"] + facts["reference_seconds"]
    return {"seconds": seconds, "tokens": facts["own_tokens"], "losses": [row["loss"] for row in rows]}


def loop_worker(folder, model, threads, dtype, attention, rows):
    """The seconds of an epoch of nothing but passes and the optimiser. A pass has one side of a pair, or both."""
    import torch
    import torch.nn.functional as F

    tokenizer, network, optimizer = bare_lora(model, threads, dtype, attention)

    def encoded(pair, side):
        prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"]
        return torch.tensor([ids[:-1], [-100] * (len(prompt) - 1) + ids[len(prompt) :]]).T

    def margin(sides):
        nats = []
        for start in range(0, 2, rows):
            ids, labels = torch.nn.utils.rnn.pad_sequence(sides[start : start + rows], True, -100).unbind(2)
            logits = network(input_ids=ids.clamp(min=0), use_cache=False).logits
            nats += [
                F.cross_entropy(a[b >= 0].float(), b[b >= 0], reduction="sum")
                for a, b in zip(logits, labels, strict=True)
            ]
        return nats[1] - nats[0]

    lines = Path(folder, "in_order.jsonl").read_text(encoding="utf-8").splitlines()
    pairs = [[encoded(pair, side) for side in ("chosen", "rejected")] for pair in map(json.loads, lines)]
    started = time.perf_counter()
    for number, sides in enumerate(pairs, 1):
        with torch.no_grad(), network.disable_adapter():
            reference = margin(sides)
        (-F.logsigmoid(BETA * (margin(sides) - reference)) / BATCH).backward()
        if number % BATCH == 0:
            optimizer.step()
            optimizer.zero_grad()
    return time.perf_counter() - started


def loop(job):
    def ours():
        run, _ = child(sys.executable, __file__, "lehr", *job, "auto")
        return run["seconds"], run["tokens"]

    return against_a_loop(ours, lambda *setting: child(sys.executable, __file__, "loop", *job, *setting)[0], (1, 2))


def trl_worker(folder, model, threads, settings):
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    class Timed(trl.DPOTrainer):
        """Counts the reference and the steps, as lehr does, and takes the pairs in the file's order."""

        seconds = 0.0

        def timed(self, method, *arguments, **options):
            started = time.perf_counter()
            result = method(*arguments, **options)
            self.seconds += time.perf_counter() - started
            return result

        def training_step(self, *arguments, **options):
            return self.timed(super().training_step, *arguments, **options)

        def _precompute_ref_logps(self, *arguments, **options):
            return self.timed(super()._precompute_ref_logps, *arguments, **options)

    torch.set_num_threads(threads)
    rows = [json.loads(line) for line in Path(folder, "in_order.jsonl").read_text(encoding="utf-8").splitlines()]
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.manual_seed(0)  # The adapters then start as lehr's do.
    network = get_peft_model(network, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    common = {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "num_train_epochs": 1, "beta": BETA}
    common |= {"learning_rate": LR, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "max_length": None}
    common |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    common |= {"gradient_accumulation_steps": BATCH // settings["per_device_train_batch_size"]}
    common |= {"train_sampling_strategy": "sequential", "output_dir": f"{folder}/trl"}
    trainer = Timed(network, args=trl.DPOConfig(**common | settings), train_dataset=Dataset.from_list(rows))
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return {"seconds": trainer.seconds, "losses": losses, "version": trl.__version__}


def main():
    # Only here, since these import lehr, which TRL's environment lacks.
    from common import header, parser, peer_python, row

    from lehr.data.hashing import permutation

    flags = parser(__doc__)
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--pairs", type=int, default=24, help=f"a multiple of {BATCH}")
    flags.add_argument("--threads", type=int, default=os.cpu_count())
    flags.add_argument("--trl", help="the python of an environment with TRL; by default one is made in .peers/")
    flags.add_argument("--all", action="store_true", help="also run three settings of TRL that are slower")
    flags.add_argument("--loop", action="store_true", help="compare with a bare loop, and not with TRL")
    options = flags.parse_args()
    pairs = conversations(options.data, options.pairs)
    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder, "pairs.jsonl"), pairs)
        write_rows(Path(folder, "in_order.jsonl"), [pairs[index] for index in permutation(len(pairs), 0, 0)])
        job = (folder, options.model, options.threads)
        if options.loop:
            return loop(job)
        python = options.trl or peer_python("trl", "trl", "peft")
        header("trainer", "pairs a second", "peak memory, GB", "largest gap to lehr's losses", "losses")
        ours, our_peak = child(sys.executable, __file__, "lehr", *job)

        def show(name, run, peak):
            gap = max(abs(one / other - 1) for one, other in zip(ours["losses"], run["losses"], strict=True))
            losses = " ".join(f"{loss:.4f}" for loss in run["losses"])
            row(name, f"{len(pairs) / run['seconds']:.3f}", f"{peak / 1e9:.2f}", f"{gap:.3%}", losses)
            return run["seconds"], peak, gap

        show("lehr", ours, our_peak)
        theirs = []
        for name, settings in (TRL_SETTINGS | (SLOWER_SETTINGS if options.all else {})).items():
            run, peak = child(python, __file__, "trl", *job, settings)
            theirs.append(show(f"TRL {run['version']}, {name}", run, peak))
    seconds, peak, gap = min(theirs)
    speed = seconds / ours["seconds"]
    print(f"\nAgainst TRL's fastest: {speed:.2f}× its speed (target: 1.3×), in {our_peak / peak:.2f}× its memory.")
    return speed >= 1.3 and our_peak < peak and gap <= 0.01


if __name__ == "__main__":
    serve({"lehr": lehr_worker, "trl": trl_worker, "loop": loop_worker})
    sys.exit(0 if main() else "A target is missed.")
