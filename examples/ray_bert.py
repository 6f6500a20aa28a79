"""Plain Ray Train and Transformers, with no word of Phalanx: teach a small BERT the topics of Debian's fortunes.

phalanx run --nodes 2 --launcher ray --secret AWS_S3_KEY --secret AWS_S3_SECRET --secret AWS_S3_ENDPOINT ray_bert.py

It needs `apt install fortunes`, and a bucket named `data`.
"""

import os
import random
from pathlib import Path

import pyarrow.fs
import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
from ray.train.torch import TorchTrainer
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["computers", "food", "law", "sports"]
EACH, HELD_OUT = 140, 120


def read_examples():
    """For training, and held out. A fortune's label is the file that it was published in."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    examples = [
        {**tokenizer(text, padding="max_length", truncation=True, max_length=40, return_tensors="pt"), "labels": label}
        for label, topic in enumerate(TOPICS)
        for text in Path("/usr/share/games/fortunes", topic).read_text().split("\n%\n")[:EACH]
    ]
    examples = [{name: torch.as_tensor(value).squeeze(0) for name, value in each.items()} for each in examples]
    random.Random(0).shuffle(examples)
    return examples[HELD_OUT:], examples[:HELD_OUT]


def fine_tune():
    print("worker", ray.train.get_context().get_world_rank(), "is on", os.uname().nodename)
    settings = TrainingArguments(
        output_dir="scratch",
        num_train_epochs=2,
        learning_rate=2e-4,
        per_device_train_batch_size=8,
        save_strategy="epoch",
        save_only_model=True,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(TOPICS))
    trainer = Trainer(model, settings, train_dataset=read_examples()[0], callbacks=[RayTrainReportCallback()])
    prepare_trainer(trainer).train()


ray.init(address="localhost:6379")
store = pyarrow.fs.S3FileSystem(
    access_key=os.environ["AWS_S3_KEY"],
    secret_key=os.environ["AWS_S3_SECRET"],
    endpoint_override=os.environ["AWS_S3_ENDPOINT"],
)
result = TorchTrainer(
    fine_tune,
    scaling_config=ScalingConfig(num_workers=2, use_gpu=torch.cuda.is_available(), placement_strategy="SPREAD"),
    run_config=RunConfig(storage_path="data/ray_bert", storage_filesystem=store),
).fit()

with result.checkpoint.as_directory() as folder:
    tuned = AutoModelForSequenceClassification.from_pretrained(Path(folder, RayTrainReportCallback.CHECKPOINT_NAME))
    batch = torch.utils.data.default_collate(read_examples()[1])
    right = tuned(**batch).logits.argmax(dim=1) == batch["labels"]
print(f"the model saved at {result.checkpoint.path} gets {right.float().mean():.0%} of the held-out fortunes right")
