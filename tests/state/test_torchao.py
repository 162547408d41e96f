"""torchao's quantized weights and optimizer states resume bit for bit."""

import pytest
import torch
from torch import nn

import cloudckpt
from tests.state.support import restore, save
from tests.state.test_subclasses import parts

quantization = pytest.importorskip("torchao.quantization")
optim = pytest.importorskip("torchao.optim")
training = pytest.importorskip("torchao.prototype.quantized_training")


@pytest.fixture(autouse=True)
def _eager():
    with torch.compiler.set_stance("force_eager"):  # its optimizers compile every step, which takes minutes
        yield


def network(config=None):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
    if config:
        quantization.quantize_(model, config(set_inductor_config=False))
    return model


def weights(model):
    return {name: parts(tensor) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "config", [quantization.Int8WeightOnlyConfig, quantization.Int8DynamicActivationInt8WeightConfig]
)
def test_int8_weights(uri, config, hooked):
    model, live, other, batch = network(config), network(config), network(config), torch.randn(32, 64)
    if hooked:
        live.register_load_state_dict_pre_hook(lambda *_: None)
    checkpoint = save(uri, {"model": model, "weight": model[0].weight})
    assert checkpoint.size < 6000  # a byte for each weight, stored once
    state = restore(uri, {"model": live, "weight": network(config)[0].weight})
    other.load_state_dict(cloudckpt.load(uri)["model"])
    assert weights(live) == weights(other) == weights(model)
    assert parts(state["weight"]) == parts(model[0].weight)
    assert torch.equal(live(batch), model(batch))


def int8_training():
    model = network()
    quantization.quantize_(model, training.int8_weight_only_quantized_training())
    return model


JOBS = {
    "8-bit": (network, optim.AdamW8bit),
    "4-bit": (network, optim.AdamW4bit),
    "fp8": (network, optim.AdamWFp8),
    "8-bit on bfloat16": (lambda: network().bfloat16(), optim.AdamW8bit),
    "8-bit on int8 weights": (int8_training, optim.AdamW8bit),
}


@pytest.mark.parametrize(("make_model", "make_optimizer"), JOBS.values(), ids=list(JOBS))
def test_training_goes_on_exactly(uri, make_model, make_optimizer):
    def make():
        model = make_model()
        return {"optimizer": make_optimizer(model.parameters(), lr=0.01), "model": model}

    def train(state):
        model, optimizer = state["model"], state["optimizer"]
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(4, 64, dtype=model[0].bias.dtype)).square().mean().backward()
            optimizer.step()
        moments = [parts(value) for p in model.parameters() for value in optimizer.state[p].values()]
        return weights(model), moments

    train(state := make())
    assert type(state["optimizer"].state[state["model"][0].weight]["exp_avg"]) is not torch.Tensor
    save(uri, state)
    expected = train(state)
    assert train(restore(uri, make())) == expected  # an optimizer that has not stepped
    assert train(restore(uri, state)) == expected


def test_lightning_resumes_int8_weights_and_8_bit_state_in_mid_epoch(tmp_path):
    lightning = pytest.importorskip("lightning")
    from cloudckpt.integrations.lightning import CloudCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, cut):
            super().__init__()
            self.net, self.cut = int8_training(), cut

        def training_step(self, batch, _):
            if self.global_step == self.cut:
                raise InterruptedError
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return optim.AdamW8bit(self.parameters(), lr=0.01)

    def fit(name, seed, cut=None):
        torch.manual_seed(seed)
        model, loader = Model(cut), torch.utils.data.DataLoader(torch.linspace(0, 1, 256).view(4, 64), 2)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        with cloudckpt.Checkpointer(tmp_path / name, every=1) as ckpt:
            options = {"default_root_dir": tmp_path, "callbacks": [CloudCheckpoint(ckpt)], **quiet}
            lightning.Trainer(accelerator="cpu", max_epochs=2, **options).fit(model, loader)
        return weights(model)

    with pytest.raises(InterruptedError):
        fit("cut", seed=0, cut=3)
    assert fit("cut", seed=1) == fit("whole", seed=0)
