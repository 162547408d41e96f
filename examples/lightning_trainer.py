"""Lightning: save, keep the best and resume. Interrupt it and run it again."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cloudckpt
from cloudckpt.integrations.lightning import CloudCheckpoint


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 3))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.003)


def make_loader(size: int, shuffle: bool) -> DataLoader:
    points = torch.randn(size, 16)
    return DataLoader(TensorDataset(points, points[:, :3].argmax(1)), batch_size=32, shuffle=shuffle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uri", default="runs/lightning")
    parser.add_argument("--epochs", type=int, default=100)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Classifier()
    with cloudckpt.Checkpointer(options.uri, best_metric="val_loss", keep_last=2) as ckpt:
        callback = CloudCheckpoint(ckpt)
        trainer = lightning.Trainer(max_epochs=options.epochs, logger=False, callbacks=[callback])
        trainer.fit(model, make_loader(512, shuffle=True), make_loader(128, shuffle=False))

    trainer.validate(dataloaders=make_loader(128, shuffle=False), ckpt_path="best")
    print(f"For Classifier.load_from_checkpoint, the best model is {callback.best_model_path}")


if __name__ == "__main__":
    main()
