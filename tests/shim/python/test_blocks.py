"""Which modules are blocks, and what they are called."""

import pytest
from torch import nn

from gradwatch._torch.model import names


def holder(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def mixed():
    return nn.Sequential(nn.Conv1d(1, 1, 1), nn.ReLU(), nn.Linear(1, 1))


def keras_layer(name, *layers):
    kind = type("Layer", (nn.Module,), {"_flatten_layers": lambda self, **how: layers})
    layer = kind()
    layer.name, layer._torch_params = name, nn.ParameterDict()
    return layer


@pytest.mark.parametrize(
    ("model", "blocks"),
    [
        (holder(main=mixed()), "main.0 main.1 main.2"),
        (holder(_module=holder(a=nn.ReLU(), b=nn.Tanh())), "a b"),
        (holder(_forward_module=(it := mixed()), _original_module=it), "0 1 2"),
        (holder(_module=nn.ReLU(), other=nn.Tanh()), "_module other"),
        (holder(layers=nn.ModuleList([mixed(), mixed()])), "layers.0 layers.1"),
        (holder(layers=nn.ModuleList([mixed()])), "layers.0.0 layers.0.1 layers.0.2"),
        (
            nn.Sequential(nn.Linear(1, 1), nn.Sequential(mixed(), mixed()), nn.Linear(1, 1)),
            "0 1.0 1.1 2",
        ),
        (keras_layer("model", keras_layer("dense"), keras_layer("dense_1")), "dense dense_1"),
    ],
)
def test_no_block_is_the_whole_model(model, blocks):
    assert [each.name for each in names.blocks(names.tree(model))] == blocks.split()
