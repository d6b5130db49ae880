"""A corpus whose rows have very different numbers of targets. Ranks import it by its class path."""

from datamodules import IGNORE, Corpus


class UnevenCorpus(Corpus):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        for inputs, targets in zip(batch["inputs"], batch["targets"], strict=True):
            targets[int(inputs.sum()) % len(targets) :] = IGNORE
        return batch
