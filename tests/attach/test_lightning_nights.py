"""A Lightning script with room for one checkpoint, under `run --stop-on critical --resume`."""

import importlib.util
import os

import pytest
import torch

from harness.attaching import incidents, run
from harness.daemon import gradwatch

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning")

SCRIPT = """
import os, lightning, torch
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    def training_step(self, x):
        x[1] /= self.global_step != int(os.environ["BAD"])
        return self.last(self.first({rows})).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
callbacks = [lightning.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=5)]
{more}
trainer = lightning.Trainer(
    accelerator="cpu", max_steps=int(os.environ["STEPS"]), accumulate_grad_batches=2,
    callbacks=callbacks, logger=False, enable_progress_bar=False,
)
data = torch.utils.data.DataLoader(torch.randn(800, 2), batch_size=4)
trainer.fit(Task(), data, ckpt_path=os.environ["RESUME_FROM"] or None)
print("went on")
"""


def start(folder, bad, steps=80, rows="x", more=""):
    return run(
        *(folder, "--stop-on=critical", "--resume"),
        script=SCRIPT.format(rows=rows, more=more),
        env=os.environ | {"BAD": str(bad), "STEPS": str(steps)},
    )


def safe_file(folder):
    return gradwatch("checkpoint", "--data", folder / "data").stdout.strip()


def test_a_callback_of_the_scripts_own_stops_too(folder):
    more = "import gradwatch; callbacks.append(gradwatch.lightning.GradwatchCallback())"
    done = start(folder, bad=14, rows="x.flip(0)", more=more)
    assert done.returncode == 93 and "went on" not in done.stdout
    saved = torch.load(safe_file(folder))
    assert saved["global_step"] == 10
    assert all(each.isfinite().all() for each in saved["state_dict"].values())
    assert incidents(folder)[0]["origin"]["sample"] is None  # Its step reorders the batch.


def test_a_checkpoint_that_is_saved_again_at_the_resume_stays_safe(folder):
    assert start(folder, bad=-1, steps=5).returncode == 0
    first = os.stat(path := safe_file(folder))
    assert start(folder, bad=7).returncode == 93
    assert safe_file(folder) == path
    assert incidents(folder)[-1]["origin"]["sample"] == 1
    assert "(step 4)" in incidents(folder)[-1]["message"]
    if os.stat(path).st_mtime_ns == first.st_mtime_ns:
        pytest.skip("this release of Lightning does not save that checkpoint again")
