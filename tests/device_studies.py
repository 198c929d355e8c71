"""Tiny projects that hold the kinds of stage that train, score and export, to build on a GPU and on the CPU."""

from helpers import EVALS, Sandbox, stories, write_jsonl
from tuning_helpers import REWARDS, save_tokenizer, tiny_pretrained, with_base, with_four_bits

TUNE = {"pairs": "data/pairs.jsonl", "epochs": 1, "limit": 24, "validation": 0.25, "batch_examples": 6}


def text_study(sandbox):
    lines = stories(4, seed=5, sentences=1)
    (sandbox.root / "data/more.txt").write_text("\n".join(lines))
    (sandbox.root / "data/upper.txt").write_text("\n".join(lines).upper())
    rows = [{"q": f"{line[:-1].rsplit(' ', 3)[0]} by the", "a": "fox", "b": "river", "answer": 1} for line in lines]
    write_jsonl(sandbox.root / "data/quiz.jsonl", rows)
    sandbox.set(
        runs={"small": {"model": {"kv_heads": 1}, "eval_every": 256}},
        cooldowns={"short": {"from": "small", "tokens": 256}},
        phases={"later": {"from": "short", "tokens": 256, "freeze": ["embed"]}},
        sft={"tuned": {"from": "small", **TUNE}, "whole": {"from": "small", "method": "full", **TUNE}},
        dpo={"liked": {"from": "tuned", "chosen": "{completion}", "rejected": " mill", **TUNE}},
        evals={name: each | {"models": ["small"]} for name, each in EVALS.items()},
        exports={"tuned": {"from": "tuned", "formats": ["hf", "gguf"]}},
    )


def media_study(sandbox, **shape):
    from media.test_phases import EVERYTHING, with_media  # It needs the `media` extra, which a GPU host may lack.

    with_media(sandbox).set(
        runs={"small": {"model": shape}},
        phases={"all": {"from": "small", "mixture": EVERYTHING, "tokens": 512, "eval_every": 512}},
        sft={"tuned": {"from": "all", **TUNE}},
    )


def on_policy_study(sandbox):
    (sandbox.root / "rewards.py").write_text(REWARDS)
    entry = {"from": "base", "max_tokens": 4, **TUNE, "epochs": 4, "lr": 0.01}
    entry["prompts"] = entry.pop("pairs")
    with_base(sandbox, "llama").set(sft=None, plugins=["rewards.py"])
    tiny_pretrained("llama", hidden_size=48).save_pretrained(save_tokenizer(sandbox.root / "large").folder)
    sandbox.set(pretrained={"large": {"from": "large"}}, distill={"tuned": entry | {"teacher": "large"}})
    sandbox.set(grpo={"solver": entry | {"reward": "letters", "samples": 8, "epochs": 12}})


STUDIES = {
    "text": text_study,
    "media": media_study,
    "own replies": on_policy_study,
    "ternary media": lambda sandbox: media_study(sandbox, weights="ternary", experts=3, expert_passes=2, codebook=16),
    "llama lora": lambda sandbox: with_base(sandbox, "llama", method="lora", **TUNE),
    "llama in full": lambda sandbox: with_base(sandbox, "llama", method="full", moments="fp32", packing=False, **TUNE),
    "llama nf4": lambda sandbox: with_four_bits(sandbox, **TUNE),
    "gpt2 lora": lambda sandbox: with_base(sandbox, "gpt2", method="lora", **TUNE),
    "granite lora": lambda sandbox: with_base(sandbox, "granitemoehybrid", require_kernels=False, **TUNE),
}


def project(folder, study, accelerator):
    sandbox = Sandbox(folder).set(
        runtime={"accelerator": accelerator, "peak_flops": 1e12},
        defaults={"tokens": 512, "schedule": {"warmup": 128}},
        runs={"small": {"branch_points": []}},
        report={"sample_tokens": 3, "validation_bytes": 1000},
    )
    STUDIES[study](sandbox)
    return sandbox


def figures(sandbox):
    """Each model's losses, and each of its scores that is a mean over many tokens."""
    found = {}
    for name, model in sandbox.read("summary.json")["models"].items():
        if model["kind"] != "pretrained":
            found |= {f"{name} step {row['step']}": row["loss"] for row in sandbox.rows(name)}
        for task, score in model["evals"].items():
            found |= {f"{name} {task} {key}": score[key] for key in ("bpb", "nats_per_token", "mse") if key in score}
    return found


def assert_learnt_from_own_replies(sandbox):
    """A GPU draws other samples than the CPU, so their losses cannot be compared."""
    assert sandbox.read("summary.json")["models"]["tuned"]["against_parent"]["held_out"]["value"] < 0
    rewards = [row["reward"] for row in sandbox.rows("solver")]
    assert sum(rewards[-4:]) > sum(rewards[:4])
