"""A script for Transformers' Trainer. Its argument is TrainingArguments', as JSON.

`resume` has it resume as usual, and `patience` has it stop early. `renames` has the model saved under other names.
"""

import json
import os
import sys

import framework_faults
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def forward(self, inputs, labels):
        return {"loss": (self.layers(inputs) - labels).square().mean()}


class Renaming(Model):
    _keys_to_ignore_on_save = None  # Trainer reads this when weights are missing.

    def state_dict(self):
        return {f"old.{name}": value for name, value in super().state_dict().items()}


class Faults(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        framework_faults.step_ended(state.global_step)


class Faulty(Trainer):
    def _save(self, output_dir, *args, **kwargs):
        framework_faults.saving(f"{output_dir}/model.safetensors")
        super()._save(output_dir, *args, **kwargs)


set_seed(0)
settings = {"save_strategy": "no", "logging_steps": 1, "eval_strategy": "epoch", **json.loads(sys.argv[1])}
resumes = settings.pop("resume", False) and os.path.isdir("out")
model = Renaming() if settings.pop("renames", False) else Model()
callbacks = [Faults, *([EarlyStoppingCallback(settings.pop("patience"))] if "patience" in settings else [])]
data = [{"inputs": torch.randn(4), "labels": torch.randn(1)} for _ in range(24)]
fixed = {"use_cpu": True, "report_to": "tensorboard", "disable_tqdm": True, "per_device_train_batch_size": 3}
arguments = TrainingArguments("out", **{"learning_rate": 0.1, **fixed, **settings})
trainer = Faulty(model, arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if resumes else None)
if trainer.is_world_process_zero():
    print(f"ended with {trainer.model.layers[1].weight.tolist()}")
