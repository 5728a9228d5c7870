"""usage: train_gpt2.py lightning|accelerate|trainer RANKS [BACKEND]

Trains distilgpt2 for a few steps, and leaves a sample of each weight's change in RANK.pt. Unless a
back end is given, it knows nothing of Halay.
"""

import sys

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

MODEL = "distilbert/distilgpt2"
STEPS, JOINT_BATCH, RATE = 3, 6, 1e-3
TEXT = """Every rank reads other lines of this text. After each step the ranks average their
gradients, so that they all hold the weights that one process would have, had it read all of the
lines by itself."""


def load():
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids)
    rows = tokens.unfold(0, 8, 2)[: STEPS * JOINT_BATCH]
    assert len(rows) == STEPS * JOINT_BATCH
    return model.train(), [{"input_ids": row, "labels": row} for row in rows]


def with_lightning(model, rows, ranks, backend=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss, sync_dist=True, batch_size=1)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    strategy = lightning.pytorch.strategies.DDPStrategy(process_group_backend=backend)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy if ranks > 1 else "auto",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    trainer.fit(Module(), DataLoader(rows[trainer.global_rank :: ranks], JOINT_BATCH // ranks))
    return trainer.callback_metrics["loss"].item()


def with_accelerate(model, rows, ranks):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), RATE), DataLoader(rows, JOINT_BATCH // ranks)
    )
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := model(**batch).loss)
        optimizer.step()
    return accelerator.gather(loss.detach()).mean().item()


def with_trainer(model, rows, ranks):
    arguments = transformers.TrainingArguments(
        "trainer",
        use_cpu=True,
        per_device_train_batch_size=JOINT_BATCH // ranks,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        logging_steps=1,  # Otherwise its loss is that of one rank.
        optim="sgd",
        learning_rate=RATE,
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss


def sample(model):
    return torch.cat([p.detach().flatten()[:: 1 + p.numel() // 1000] for p in model.parameters()])


if __name__ == "__main__":
    framework, ranks, *backend = sys.argv[1:]
    if backend:
        import halay.distributed  # noqa: F401
    model, rows = load()
    before = sample(model)
    loss = globals()[f"with_{framework}"](model, rows, int(ranks), *backend)
    rank, used = 0, None
    if dist.is_initialized():
        rank, used = dist.get_rank(), dist.group.WORLD._get_backend(torch.device("cpu")).name()
    torch.save({"change": sample(model) - before, "loss": loss, "runs on": used}, f"{rank}.pt")
    if dist.is_initialized():
        dist.barrier()
