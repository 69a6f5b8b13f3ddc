"""Convert a model to block diffusion with Lightning's usual calls. See "From a script" in the manual.

python examples/lightning_script.py [MODEL] [STEPS]
"""

import sys
from typing import Any

from datasets import Dataset
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_dlm import AdamW, BlockDLM, DataModule, WarmupStableDecay
from lit_dlm.methods.block_dlm import ThresholdSampler


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "60") -> None:
    seed_everything(0)
    sums = [{"question": f"What is {a} + {b}?", "answer": f"{a} + {b} = {a + b}"} for a in range(20) for b in range(20)]
    rows = Dataset.from_list(sums).train_test_split(test_size=20, seed=0)
    data = DataModule(train=rows["train"], test=rows["test"], predict=[{"prompt": "What is 7 + 5?"}], batch_size=8)

    model = BlockDLM(
        AutoModelForCausalLM.from_pretrained(name),
        tokenizer=AutoTokenizer.from_pretrained(name),
        block_size=4,
        token_shift=True,
        optimizer=AdamW(learning_rate=3e-4, warmup_ratio=0.1, schedule=WarmupStableDecay()),
        sampler=ThresholdSampler(max_new_tokens=16),
    )

    best = ModelCheckpoint(monitor="val/bound")
    trainer = Trainer(
        devices=1,
        max_steps=int(steps),
        val_check_interval=30,
        log_every_n_steps=10,
        gradient_clip_val=1.0,
        logger=CSVLogger("runs", name="script"),
        callbacks=[best, LearningRateMonitor()],
    )
    trainer.fit(model, data)

    model = BlockDLM.load_from_checkpoint(best.best_model_path)
    [figures] = trainer.test(model, data, verbose=False)
    print(f"Accuracy {figures['test/accuracy']:.0%} at {figures['test/tpf']:.2f} tokens per forward pass")
    answers: Any = trainer.predict(model, data)  # a Generation for each prompt
    print(answers[0].text)

    model.save_pretrained("runs/script/model")
    print("Saved with block size", BlockDLM.from_pretrained("runs/script/model").hparams.block_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
