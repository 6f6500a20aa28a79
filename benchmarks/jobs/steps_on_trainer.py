"""Trainer fine-tunes a tiny ViT with DDP: `steps_on_trainer.py FOLDER STEPS`. It takes notes as steps.py does."""

import os
import sys
import time
from pathlib import Path

import torch
import torchvision
from transformers import Trainer, TrainerCallback, TrainingArguments, ViTConfig, ViTForImageClassification


class NoteFirstStep(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            Path(args.output_dir, f"first-{args.process_index}-{os.getpid()}-{time.time()}").touch()


def collate(rows):
    images, labels = torch.utils.data.default_collate(rows)
    return {"pixel_values": images, "labels": labels}


if __name__ == "__main__":
    images = torchvision.datasets.FakeData(1024, (3, 16, 16), transform=torchvision.transforms.ToTensor())
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = ViTForImageClassification(ViTConfig(image_size=16, patch_size=4, num_labels=10, **shape))
    arguments = TrainingArguments(
        sys.argv[1],
        max_steps=int(sys.argv[2]),
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, arguments, collate, images, callbacks=[NoteFirstStep]).train()
    torch.distributed.destroy_process_group()
    time.sleep(0.1)  # Or gloo's threads now and then abort the process as it exits.
