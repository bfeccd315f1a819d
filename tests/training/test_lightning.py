"""The callback in a real Trainer, under both of Lightning's names."""

import csv
from pathlib import Path

import pytest
import torch
from torch import nn

import layerprof

pytestmark = pytest.mark.filterwarnings("ignore:.*(num_workers|logging interval|GPU available)")


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return pytest.importorskip(request.param)


def callback(**options):
    from layerprof.lightning import LayerProfCallback

    return LayerProfCallback(**options)


def build(pl, fails_at=None):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

        def training_step(self, batch, batch_idx):
            if batch_idx == fails_at:
                raise KeyError("bad batch")
            for block in self.blocks:
                batch = block(batch)
            return batch.square().mean()

        def validation_step(self, batch):
            self.blocks[0](batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    return Model()


def fit(pl, model, callbacks, logger=False, **options):
    batches = torch.utils.data.DataLoader(torch.ones(6, 7, 4))
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=callbacks,
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, batches, batches)
    return model


def test_it_profiles_training_batches_logs_them_and_changes_nothing(pl, tmp_path, capsys):
    watcher, logger = callback(every=5), pl.loggers.CSVLogger(tmp_path)
    options = {"accumulate_grad_batches": 2, "val_check_interval": 1}
    watched = fit(pl, build(pl), [watcher], logger, **options)
    plain = fit(pl, build(pl), [], **options)
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))

    blocks = watcher.profile.rows()[0]
    assert (blocks.module, blocks.calls, blocks.length, blocks.samples) == ("blocks.*", 3, 7, 3)
    assert "The most time goes to" in capsys.readouterr().out
    logged = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [int(line["step"]) for line in logged] == [0, 0, 3, 5]
    assert all(float(line["layerprof/backward_ms/blocks.all"]) > 0 for line in logged)


def test_a_length_function_and_silence(pl, capsys):
    watcher = callback(length=lambda batch: batch.numel(), verbose=False)
    fit(pl, build(pl), [watcher])
    assert watcher.profile.rows()[0].length == 28
    assert "time goes" not in capsys.readouterr().out


def test_an_exception_detaches_it(pl):
    model, watcher = build(pl, fails_at=1), callback()
    with pytest.raises(KeyError):
        fit(pl, model, [watcher])
    assert model.blocks[0]._compiled_call_impl is None
    assert "stopped early" in str(watcher.profile)


def test_a_compiled_model_is_one_unit_and_is_not_recompiled(pl):
    def count_graphs(callbacks):
        torch.compiler.reset()
        graphs = []
        model = torch.compile(build(pl), backend=lambda graph, _: graphs.append(1) or graph)
        fit(pl, model, callbacks, limit_val_batches=0)
        return len(graphs)

    watcher = callback(every=3)
    assert count_graphs([watcher]) == count_graphs([])
    unit, _outside = watcher.profile.rows()
    assert unit.compiled and unit.calls == 1 and unit.backward_ms > 0


@pytest.mark.parametrize("options", [{"every": 0}, {"length": 384}])
def test_bad_arguments_fail_before_training(pl, options):
    with pytest.raises(layerprof.UsageError):
        callback(**options)
