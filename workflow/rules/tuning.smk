# Fine-tune a model.
use rule pretrain as sft with:
    wildcard_constraints:
        stage=plan.stages("sft"),
