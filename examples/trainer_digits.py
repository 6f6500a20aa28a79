"""Hugging Face's Trainer with no checkpoints, on scikit-learn's handwritten digits. See docs/recipes/trainer.md.

The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse

import torch
from crash import crash_once
from sklearn.datasets import load_digits
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--lr", type=float, default=0.005)
parser.add_argument("--crash-at", type=int, metavar="STEP")
options = parser.parse_args()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, pixels, labels):
        logits = self.net(pixels)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Crash(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        crash_once(state.global_step, options.crash_at)


set_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
rows = [{"pixels": x.float() / 16, "labels": y} for x, y in zip(images, labels, strict=True)]
train_set, held_out = torch.utils.data.random_split(rows, [1437, 360])
arguments = TrainingArguments(
    "output",
    learning_rate=options.lr,
    max_steps=120,
    per_device_train_batch_size=32,
    logging_steps=10,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(Classifier(), arguments, train_dataset=train_set, callbacks=[Crash])
trainer.train()
trainer.save_model("model")
predicted = trainer.predict(held_out)
if trainer.is_world_process_zero():
    accuracy = (predicted.predictions.argmax(1) == predicted.label_ids).mean()
    print(f"lr {options.lr}, world size {arguments.world_size}: held-out accuracy {accuracy:.1%}")
