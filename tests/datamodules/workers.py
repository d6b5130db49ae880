"""What the processes of the tests run. They are forked from a server, which must be able to import it."""

import os
import sys

import torch
from lightning.pytorch import LightningModule, Trainer

from datamodules import Corpus
from datamodules.corpus.tokens import preparing
from tests.processes import PATIENCE, SERVER


def run_two(work, *arguments):
    """Calls `work(rank, *arguments)` in two processes at the same moment, and returns both results."""
    start, results = SERVER.Barrier(2), SERVER.Queue()
    processes = [SERVER.Process(target=_main, args=(work, n, arguments, start, results)) for n in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    return [result for _, result in sorted(results.get() for _ in processes)]


def _main(work, rank, arguments, start, results):
    torch.set_num_threads(1)
    start.wait(PATIENCE)
    results.put((rank, work(rank, *arguments)))


def prepare_offline(rank, sources, cache):
    """The sides that this process tokenized, and each source's fingerprint."""
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    built, write_tokens = [], preparing.write_tokens
    preparing.write_tokens = lambda stem, *rest: built.append(stem.name) or write_tokens(stem, *rest)
    corpora = [Corpus(source, cache_dir=cache) for source in sources]
    for corpus in corpora:
        corpus.prepare_data()
        next(iter(corpus.train_dataloader()))
    assert "datasets" not in sys.modules
    return built, [corpus.fingerprint() for corpus in corpora]


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.rows, self.bytes = [], 0

    def training_step(self, batch):
        self.rows.append(batch["inputs"].tolist())
        return self.weight * 1

    def validation_step(self, batch):
        self.bytes += int(batch["bytes"].sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def train_and_resume(rank, folder, port):
    """The rows that this rank of a stock Trainer trained on, and the bytes that it validated on."""
    os.chdir(folder)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PL_GLOBAL_SEED="0")
    model = Recorder()
    for steps, checkpoint in ((3, None), (8, "3.ckpt")):
        corpus = Corpus("a.txt", context=16, batch_size=8, cache_dir="cache")
        trainer = Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            accumulate_grad_batches=2,
            max_steps=steps,
            num_sanity_val_steps=0,
            barebones=True,
        )
        trainer.fit(model, corpus, ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{steps}.ckpt")
    model.bytes = 0
    trainer.validate(model, corpus, verbose=False)
    trainer.strategy.barrier()
    return model.rows, model.bytes
