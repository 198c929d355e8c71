"""GRPO and distillation with LoRA on SmolLM2-135M-Instruct, against TRL's trainers, in steps a second on the CPU.

The reward differs between nearly all replies, which is lehr's worst case: it can skip no group. The teacher is the
model itself. Each side's first step is left out.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from workers import child, serve, write_rows

RANK, PROMPTS, SAMPLES, MAX_TOKENS, STEPS = 16, 4, 8, 48, 3
BATCH = {"grpo": PROMPTS, "distill": PROMPTS * 4}
REWARD = "from lehr import plugin\n\n@plugin.reward\ndef length(reply, record):\n    return len(reply)\n"
# The type of the weights, the attention, and the rows of a pass. TRL's gradient checkpointing is off.
TRL_SETTINGS = [("bfloat16", "sdpa", 8), ("bfloat16", "eager", 8)]
OTHER_SETTINGS = [("float32", "sdpa", 8), ("bfloat16", "eager", 16), ("bfloat16", "eager", 2)]


def lehr_worker(folder, model, threads, method):
    from lehr.pipeline.engines import plan_for_dvc
    from lehr.pipeline.project import Project
    from lehr.pipeline.runner import run_stage

    os.chdir(folder)
    Path("rewards.py").write_text(REWARD)
    entry = {"from": "base", "prompts": "prompts.jsonl", "rank": RANK, "batch_examples": BATCH[method], "validation": 0}
    entry |= {"max_tokens": MAX_TOKENS, "stop_after": STEPS}
    entry |= {"reward": "length", "samples": SAMPLES} if method == "grpo" else {"teacher": "base"}
    params = {"runtime": {"threads": threads, "log_every": 1}, "plugins": ["rewards.py"], method: {"tuned": entry}}
    Path("params.yaml").write_text(json.dumps(params | {"pretrained": {"base": {"from": model}}}))
    project = Project(Path(folder), Path(tempfile.mkdtemp(dir=folder)))
    plan_for_dvc(project)
    for stage in ("models/base", "models/tuned"):
        run_stage(project, stage)
    return [json.loads(line)["seconds"] for line in Path("results/models/tuned/train.jsonl").read_text().splitlines()]


def trl_worker(folder, model, threads, method, dtype, attention, rows):
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_, **__):
            seconds[-1] += time.perf_counter()

    def load():
        return AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), attn_implementation=attention)

    torch.set_num_threads(threads)
    seconds = []
    prompts = [json.loads(line)["prompt"] for line in Path(folder, "prompts.jsonl").read_text().splitlines()]
    replies = BATCH[method] * (SAMPLES if method == "grpo" else 1)
    options = {"gradient_checkpointing": False, "bf16": dtype == "bfloat16", "use_cpu": True, "max_steps": STEPS}
    options |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": replies // rows}
    options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "output_dir": f"{folder}/trl"}
    options |= {"max_completion_length": MAX_TOKENS}
    shared = {"train_dataset": Dataset.from_list([{"prompt": [{"role": "user", "content": each}]} for each in prompts])}
    shared |= {
        "peft_config": LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        "callbacks": [Clock],
    }
    if method == "grpo":

        def length(completions, **_):
            return [float(len(each[0]["content"])) for each in completions]

        trainer = trl.GRPOTrainer(load(), length, trl.GRPOConfig(num_generations=SAMPLES, **options), **shared)
    else:
        trainer = trl.DistillationTrainer(
            load(), teacher_model=load(), args=trl.DistillationConfig(**options), **shared
        )
    trainer.train()
    return seconds


def main():
    # Only here, since these import lehr, which TRL's environment lacks.
    from common import header, parser, peer_python, row

    flags = parser(__doc__)
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--methods", nargs="+", default=list(BATCH), choices=BATCH)
    flags.add_argument("--threads", type=int, default=os.cpu_count())
    flags.add_argument("--trl", help="the python of an environment with TRL; by default one is made in .peers/")
    flags.add_argument("--all", action="store_true", help="also run three other settings of TRL")
    options = flags.parse_args()
    python = options.trl or peer_python("trl", "trl", "peft")
    lines = next(Path(options.data, "gsm8k").glob("*.jsonl")).read_text(encoding="utf-8").splitlines()
    questions = [question for line in lines if 150 < len(question := json.loads(line)["question"]) < 200]
    met = True
    header("method", "trainer", "seconds a step", "peak memory, GB")
    for method in options.methods:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(Path(folder, "prompts.jsonl"), [{"prompt": each} for each in questions[: STEPS * BATCH[method]]])
            runs = []
            for setting in (None, *TRL_SETTINGS, *(OTHER_SETTINGS if options.all else ())):
                job = (folder, options.model, options.threads, method)
                worker = (
                    (python, __file__, "trl", *job, *setting) if setting else (sys.executable, __file__, "lehr", *job)
                )
                seconds, peak = child(*worker)
                runs.append((median(seconds[1:]), peak))
                row(method, f"TRL, {setting}" if setting else "lehr", f"{runs[-1][0]:.2f}", f"{peak / 1e9:.2f}")
        (ours, our_peak), (theirs, their_peak) = runs[0], min(runs[1:])
        print(f"{method}: {theirs / ours:.2f}× TRL's speed (target: 1.5×), in {our_peak / their_peak:.2f}× its memory.")
        met = met and theirs / ours >= 1.5 and our_peak <= their_peak
    return met


if __name__ == "__main__":
    serve({"lehr": lehr_worker, "trl": trl_worker})
    sys.exit(0 if main() else "A target is missed.")
