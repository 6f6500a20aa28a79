"""Trainer with one of Transformers' own models. From version 5, a ViT is saved under other names than it has."""

import json
import os
import sys

import framework_faults
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed


class Faults(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        framework_faults.step_ended(state.global_step)


set_seed(0)
settings = json.loads(sys.argv[1])
resumes = settings.pop("resume", False) and os.path.isdir("out/checkpoint-2")
shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = ViTForImageClassification(ViTConfig(image_size=4, patch_size=2, num_channels=1, **shape))
data = [{"pixel_values": torch.randn(1, 4, 4), "labels": index % 2} for index in range(48)]
fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "learning_rate": 0.1, "num_train_epochs": 1}
trainer = Trainer(model, TrainingArguments("out", **fixed, **settings), train_dataset=data, callbacks=[Faults])
trainer.train(resume_from_checkpoint=resumes)
print(f"ended with {[each.sum().item() for each in model.parameters()]}")
