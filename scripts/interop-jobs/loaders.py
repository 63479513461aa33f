"""PyTorch jobs on an ImageFolder: loaders.py RECIPE ROOT TRACES. Only `install` knows of aicache."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import data
from torchvision import datasets, transforms
from tracing import record, seed

EPOCHS = 3


def folder() -> Any:
    steps = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip()]
    return datasets.ImageFolder(sys.argv[2], transforms.Compose([*steps, transforms.ToTensor()]))


def loader(dataset: Any, **options: Any) -> Any:
    return data.DataLoader(dataset, **{"batch_size": 8, "num_workers": 2, **options})


def consume(batches: Iterable[Any]) -> None:
    for images, labels in batches:
        record(images, labels)


def plain(**options: Any) -> None:
    training, validation = data.random_split(folder(), [0.8, 0.2])
    loaders = [loader(training, shuffle=True, **options), loader(validation, num_workers=0)]
    for _ in range(EPOCHS):
        consume(itertools.chain(*loaders))


def install() -> None:
    import aicache

    aicache.install()
    plain()


def persistent() -> None:
    plain(persistent_workers=True, generator=torch.Generator().manual_seed(3))


def spawned() -> None:
    """The trainer is spawned, and so are its workers."""
    torch.multiprocessing.spawn(spawned_trainer)


def spawned_trainer(_rank: int) -> None:
    seed()
    plain(multiprocessing_context="spawn", num_workers=1, persistent_workers=True)


def early_break() -> None:
    batches = loader(folder(), shuffle=True, persistent_workers=True)
    for limit in (5, 1, None, 20):
        consume(itertools.islice(batches, limit))


def resume() -> None:
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, second = (
        StatefulDataLoader(folder(), batch_size=8, shuffle=True, num_workers=2) for _ in range(2)
    )
    consume(itertools.islice(first, 11))
    second.load_state_dict(first.state_dict())
    del first
    for _ in range(EPOCHS):
        consume(second)


def distributed() -> None:
    torch.distributed.init_process_group("gloo")
    dataset = folder()
    sampler = data.DistributedSampler(dataset)
    batches = loader(dataset, sampler=sampler)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        consume(batches)
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def lightning(weighted: bool = False) -> None:
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(3 * 32 * 32, 10)

        def training_step(self, batch: Any, _number: int) -> Any:
            loss = torch.nn.functional.cross_entropy(self.layer(batch[0].flatten(1)), batch[1])
            record(*batch, loss.detach())
            return loss

        def validation_step(self, batch: Any, _number: int) -> None:
            record(*batch)

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    training, validation = data.random_split(folder(), [0.8, 0.2])
    sampler = data.WeightedRandomSampler(range(len(training)), 200) if weighted else None
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, **quiet)
    trainer.fit(
        Model(), loader(training, shuffle=not weighted, sampler=sampler), loader(validation)
    )


def lightning_weighted() -> None:
    lightning(weighted=True)


def accelerate() -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    batches = accelerator.prepare(loader(folder(), shuffle=True))
    consume(accelerator.skip_first_batches(batches, 4))
    for _ in range(EPOCHS):
        consume(batches)
    accelerator.end_training()


if __name__ == "__main__":
    seed()
    globals()[sys.argv[1]]()
