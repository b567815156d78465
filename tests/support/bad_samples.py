"""Training runs over a dataset with one bad label, by every way that a batch can reach a model."""

import contextlib
import logging
import random
import tempfile
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import cudadbg

CLASSES, WIDTH, TOKENS = 10, 4, 6


class Records(data.Dataset):
    """Each `decoy` field holds the number that is bad as a label, in rows of other samples."""

    def __init__(self, size, bad=None, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.features = torch.randn(size, WIDTH, generator=generator)
        self.labels = torch.randint(CLASSES, (size,), generator=generator)
        self.decoys = torch.randint(CLASSES - 2, CLASSES + 2, (size, TOKENS), generator=generator)
        self.paths = [f"images/{n}.png" for n in range(size)]
        if bad is not None:
            self.labels[bad] = CLASSES

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, n):
        return {"x": self.features[n], "labels": self.labels[n], "decoy": self.decoys[n]}


class Net(nn.Module):
    def __init__(self, is_computing=False):
        super().__init__()
        self.head, self.is_computing = nn.Linear(WIDTH, CLASSES), is_computing

    def forward(self, x, labels, decoy):
        if self.is_computing:  # the last class becomes the bad value
            labels = labels + 1
        return {"loss": F.cross_entropy(self.head(x), labels)}


def sorting_collate(samples):
    return data.default_collate(sorted(samples, key=lambda sample: sample["x"][0]))


def loop(model, batches, *, steps_every=1, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.cuda().parameters(), lr=0.01)
    for number, batch in enumerate(batches, 1):
        batch = {name: field.cuda(non_blocking=True) for name, field in batch.items()}
        model(**batch)["loss"].backward()
        if number % steps_every == 0:
            optimizer.step()
            optimizer.zero_grad()
    cudadbg.flush()


def _plain(**options):
    return lambda model, records, size: loop(model, data.DataLoader(records, size, **options))


def _distributed(model, records, size):
    for rank in range(2):
        sampler = data.DistributedSampler(records, num_replicas=2, rank=rank)
        loop(model, data.DataLoader(records, size, sampler=sampler))


def _subset(model, records, size):
    """The subset is reversed twice over, so that its indices are still those of the records."""
    backwards = range(len(records) - 1, -1, -1)
    subset = data.Subset(data.Subset(records, backwards), backwards)
    loop(model, data.DataLoader(subset, size, shuffle=True))


def _several(model, records, size):
    healthy = Records(len(records))
    healthy.labels.clamp_(max=CLASSES - 2)
    other = data.DataLoader(healthy, size, shuffle=True)
    pairs = zip(data.DataLoader(records, size, shuffle=True), other, strict=True)
    loop(model, (batch for pair in pairs for batch in pair))


def _deferred(model, records, size):
    with cudadbg.watch(defer=True):
        loop(model, data.DataLoader(records, size, shuffle=True), steps_every=3)


def _compiled(model, records, size):
    compiled = torch.compile(model.cuda())
    loop(compiled, data.DataLoader(records, size, shuffle=True))


def _accelerate(model, records, size):
    from accelerate import Accelerator

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = data.DataLoader(records, size, shuffle=True)
    model, optimizer, loader = Accelerator().prepare(model, optimizer, loader)
    loop(model, loader, optimizer=optimizer)


def _trainer(model, records, size):
    import transformers

    class OnOneGpu(transformers.TrainingArguments):
        n_gpu = 1  # the simulator has two, and no NCCL between them

    with tempfile.TemporaryDirectory() as folder:
        arguments = OnOneGpu(
            folder,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=3,
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            optim="sgd",
            seed=random.randrange(1000),
        )
        transformers.Trainer(model, arguments, train_dataset=records).train()


def _lightning(model, records, size):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            return F.cross_entropy(self.model.head(batch["x"]), batch["labels"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = lightning.Trainer(max_epochs=1, devices=1, barebones=True, val_check_interval=2)
    loaders = data.DataLoader(records, size, shuffle=True), data.DataLoader(Records(8), size)
    trainer.fit(Task(), *loaders)


WAYS = {
    "shuffled": _plain(shuffle=True),
    "workers": _plain(shuffle=True, num_workers=2, pin_memory=True),
    "out of order": _plain(shuffle=True, num_workers=2, in_order=False),
    "sorting collate": _plain(shuffle=True, collate_fn=sorting_collate),
    "sorting workers": _plain(collate_fn=sorting_collate, num_workers=1, pin_memory=True),
    "distributed": _distributed,
    "subset": _subset,
    "several loaders": _several,
    "deferred": _deferred,
    "compiled": _compiled,
    "accelerate": _accelerate,
    "Trainer": _trainer,
    "Lightning": _lightning,
}


def run(way, seed, *, is_computing=False):
    """Gives the error, and the sample that is bad or that the model makes a bad label of."""
    random.seed(seed)
    torch.manual_seed(seed)
    size = 4 if way == "compiled" else random.choice([2, 4, 8])
    bad = random.randrange(count := size * 6)
    records = Records(count, bad, seed)
    if is_computing:
        records.labels.clamp_(max=CLASSES - 2)[bad] = CLASSES - 1
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        try:
            with cudadbg.watch():
                WAYS[way](Net(is_computing), records, size)
        except cudadbg.CheckError as error:
            return error.with_traceback(None), bad
    raise AssertionError(f"{way}, with seed {seed}, raised nothing")
