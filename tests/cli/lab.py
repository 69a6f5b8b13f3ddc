import yaml

from tests.tiny import SIZES, write_rows

METHODS = ["ar", "dlm", "sigma", "pdd", "dlite"]


def build_lab(folder):
    """A little data, and in `lab/` a config for each method, all starting from `ar.yaml`'s run."""
    rows = [
        {"question": f"Ann has {a} pens , buys {b} .", "answer": f"#### {a + b}"} for a in range(6) for b in range(5)
    ]
    write_rows(folder / "train.jsonl", rows)
    write_rows(folder / "prompts.jsonl", [rows[index] for index in (0, 7, 29, 7, 13)])
    shared = {
        "data": {"train": "train.jsonl", "test": "prompts.jsonl", "batch_size": 6},
        "trainer": {"max_steps": 4, "log_every_n_steps": 1, "accelerator": "cpu", "enable_progress_bar": False},
    }
    common = {"optimizer": {"learning_rate": 0.003}, "sampler": {"max_new_tokens": 6}}
    models = {
        "ar": ("lit_dlm.Autoregressive", {"backbone": "builtin:qwen3", "config_overrides": SIZES}),
        "dlm": ("lit_dlm.BlockDLM", {"backbone": "lab/ar.yaml", "block_size": 4}),
        "sigma": ("lit_dlm.SigmaContinuous", {"backbone": "lab/ar.yaml", "block_size": 4, "cross_entropy_weight": 1}),
        "pdd": ("lit_dlm.PDDStudent", {"backbone": "lab/sigma.yaml", "steps": 2, "fine_steps": 4, "lora": {"rank": 2}}),
        "dlite": (
            "lit_dlm.DLiteDrafter",
            {"target": "lab/ar.yaml", "feature_count": 2, "layers": 1, "head": {"rank": 8}},
        ),
    }
    (folder / "lab").mkdir()
    for name, (class_path, init_args) in models.items():
        model = {"class_path": class_path, "init_args": {**init_args, **common}}
        (folder / "lab" / f"{name}.yaml").write_text(yaml.safe_dump({**shared, "model": model}))
    return folder
