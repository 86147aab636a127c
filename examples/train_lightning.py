"""Lightning, which calls the forward from inside the optimizer's step.

python examples/train_lightning.py
"""

import lightning
import torch
from torch.utils.data import DataLoader
from train_blocks import ByteModel, random_batch

import compile_budget


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = ByteModel()

    def training_step(self, tokens: torch.Tensor, step: int) -> torch.Tensor:
        loss = self.model(tokens)
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    compile_budget.enable(device_memory="auto")  # the one added line

    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(Task(), DataLoader(random_batch(21 * 16), batch_size=16))


if __name__ == "__main__":
    main()
