import importlib.util

import pytest

import gradwatch
from harness.language import make_trl_trainer
from harness.models import break_backward, place

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("trl", "peft"))), reason="needs trl and peft"
)


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_with_lora_it_has_the_norm_and_the_origin(daemon, folder, method):
    import transformers

    trainer = make_trl_trainer(method, folder, max_steps=4, gradient_accumulation_steps=2)

    class Fault(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3:
                break_backward(trainer.model.get_base_model().model.layers[1].mlp)

    trainer.add_callback(Fault())
    gradwatch.transformers.attach(trainer)
    trainer.train()
    for row, entry in zip(daemon.steps()[:3], trainer.state.log_history, strict=False):
        assert row["step"] == entry["step"]
        assert (
            row["grad_norm"] == pytest.approx(entry["grad_norm"], rel=1e-5)
            and row["grad_norm"] > 1e-4
        )
    (incident,) = daemon.incidents()
    assert place(incident) == (4, 0, "backward", "base_model.model.model.layers.1")


def test_a_rerun_is_refused_where_it_would_use_up_generated_samples(folder):
    with pytest.raises(ValueError, match="rerun=True cannot work under GRPOTrainer"):
        gradwatch.transformers.attach(make_trl_trainer("GRPO", folder, max_steps=1), rerun=True)
