"""Lightning with a Hydra config, on scikit-learn's handwritten digits. See docs/recipes/lightning-hydra.md.

The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import hydra
import lightning
import torch
from crash import crash_once
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(lightning.LightningModule):
    def __init__(self, lr, crash_at):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        crash_once(self.global_step, self.hparams.crash_at)
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        scores = self.net(images)
        self.log("val_loss", nn.functional.cross_entropy(scores, labels), sync_dist=True)
        self.log("accuracy", (scores.argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


@hydra.main(version_base=None, config_path=".", config_name="lightning_hydra")
def main(config):
    lightning.seed_everything(0, verbose=False)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train_set, held_out = random_split(TensorDataset(images.float() / 16, labels), [1437, 360])
    loaders = DataLoader(train_set, config.batch_size, shuffle=True), DataLoader(held_out, 90)
    trainer = lightning.Trainer(accelerator="cuda" if torch.cuda.is_available() else "cpu", **config.trainer)
    trainer.fit(Classifier(config.lr, config.crash_at), *loaders)
    if trainer.is_global_zero:
        accuracy = trainer.callback_metrics["accuracy"]
        print(f"lr {config.lr}, world size {trainer.world_size}: held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
