"""What real steps on the CPU cost. `python -m tests.costs.measuring FIT_ARGUMENTS` compares that with `plan`."""

import gc
import sys
from itertools import accumulate

import torch
from lightning import Callback
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

from lit_dlm.cli.commands.plan import Plan
from lit_dlm.config.parsed import Parsed
from lit_dlm.runs.setting_up import set_up


class PeakTensorMemory(Callback):
    """The weights, plus the most that torch's allocator has handed out at once since training began."""

    peak = None

    def on_train_start(self, trainer, module):
        gc.collect()  # or what an earlier measurement left behind would be freed during this one
        tensors = (*module.parameters(), *module.buffers())
        self._weights = sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in tensors)
        self._profile = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self._profile.start()

    def on_train_end(self, trainer, module):
        self._profile.stop()
        events = [event for event in self._profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        self.peak = self._weights + max(accumulate(changes))


def estimated_and_measured(arguments):
    """In bytes, on this rank."""
    fit, memory = set_up(Parsed(["fit", *arguments])), PeakTensorMemory()
    trainer = fit.trainers.make([memory], logger=False, enable_checkpointing=False, limit_val_batches=0)
    trainer.fit(fit.model, fit.data)
    return sum(Plan.of(arguments).memory().values()), memory.peak


def random_text(folder, characters):
    """The built-in tokenizer has a token for each of these bytes, and for no run of them."""
    letters = torch.randint(0, 4, (characters,), generator=torch.Generator().manual_seed(0)).tolist()
    folder.mkdir()
    (folder / "text.txt").write_text("".join("qxzj"[letter] for letter in letters))
    return str(folder)


if __name__ == "__main__":
    estimated, measured = estimated_and_measured(sys.argv[1:])
    print(f"estimated {estimated / 2**30:.3f} GiB, measured {measured / 2**30:.3f} GiB: {estimated / measured:.2f}")
