"""Lightning, Trainer or Accelerate, set up for GPUs: frameworks_on_gpus.py DTYPE NAME..."""

import os
import sys

import torch
from torch import nn

DTYPE = getattr(torch, sys.argv[1])
SHORT = {torch.float16: "fp16", torch.bfloat16: "bf16"}[DTYPE]
torch.manual_seed(0)
DATA = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(64, 4)]


class Model(nn.Linear):
    def forward(self, x, labels):
        output = super().forward(x)
        assert output.dtype == DTYPE
        return {"loss": nn.functional.mse_loss(output, labels) / 1000}


def with_lightning(model):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self.all_gather(self.training_step(batch)).mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    module, loader = Module(), torch.utils.data.DataLoader(DATA, 4, pin_memory=True)
    module.model = model
    for epochs, checkpoint in ((1, None), (2, "last.ckpt")):
        trainer = lightning.Trainer(
            accelerator="gpu",
            devices=torch.cuda.device_count(),
            num_nodes=int(os.environ["NNODES"]),
            strategy="ddp",
            precision=f"{SHORT.removeprefix('fp')}-mixed",
            max_epochs=epochs,
            callbacks=[lightning.pytorch.callbacks.DeviceStatsMonitor()],
        )
        trainer.fit(module, loader, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")


def with_trainer(model):
    from transformers import Trainer, TrainingArguments

    options = {SHORT: True, "tf32": True, "ddp_backend": "nccl", "skip_memory_metrics": False, "save_strategy": "epoch"}
    for epochs in (1, 2):
        arguments = TrainingArguments("out", num_train_epochs=epochs, **options)
        trainer = Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA)
        trainer.train(resume_from_checkpoint=epochs > 1)
        trainer.evaluate()


def with_accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision=SHORT)
    assert accelerator.device.type == "cuda"
    loader = torch.utils.data.DataLoader(DATA, 4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        accelerator.backward(loss := model(**batch)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert len(accelerator.gather(loss)) == int(os.environ["WORLD_SIZE"])
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    accelerator.load_state("state")


for name in sys.argv[2:]:
    model = Model(4, 1)
    before = model.weight.clone()
    globals()[f"with_{name}"](model)
    assert not torch.equal(model.weight, before)
    print(f"\n{name} ends with {model.weight.tolist()}")
