"""Lightning, which starts the ranks itself: python with_lightning.py allfold"""

import sys
from typing import Any

import lightning
import tiny_gpt2
import torch
from lightning.pytorch.strategies import DDPStrategy


class Task(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = tiny_gpt2.build()

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return tiny_gpt2.optimizer(self.model)


def main(backend: str) -> None:
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=tiny_gpt2.RANKS,
        strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    task = Task()
    trainer.fit(task, torch.utils.data.DataLoader(tiny_gpt2.dataset(), tiny_gpt2.BATCH))
    print(tiny_gpt2.summary(task.model), flush=True)
    trainer.strategy.barrier()  # Rank 0 is the launcher too, and must not leave first.


if __name__ == "__main__":
    main(sys.argv[1])
