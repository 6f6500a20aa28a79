"""Lightning fine-tunes a tiny ViT with DDP: `steps_on_lightning.py FOLDER STEPS`. It takes notes as steps.py does."""

import os
import sys
import time
from pathlib import Path

import lightning
import torch
import torchvision
from transformers import ViTConfig, ViTForImageClassification


class Classifier(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.model = ViTForImageClassification(ViTConfig(image_size=16, patch_size=4, num_labels=10, **shape))

    def training_step(self, batch):
        images, labels = batch
        return self.model(pixel_values=images, labels=labels).loss

    def on_train_batch_end(self, *_):
        if self.global_step == 1:
            Path(self.folder, f"first-{self.global_rank}-{os.getpid()}-{time.time()}").touch()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    images = torchvision.datasets.FakeData(1024, (3, 16, 16), transform=torchvision.transforms.ToTensor())
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_steps=int(sys.argv[2]),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(sys.argv[1]), torch.utils.data.DataLoader(images, batch_size=8))
    torch.distributed.destroy_process_group()
    time.sleep(0.1)  # Or gloo's threads now and then abort the process as it exits.
