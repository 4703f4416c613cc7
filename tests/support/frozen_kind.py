"""A further kind of model, in one file: a table's network whose hidden layers stay as they were drawn."""

from dataclasses import dataclass

from shardfit.kinds.builtin.kind import BuiltinKind
from shardfit.kinds.builtin.spec import NetworkSpec
from shardfit.serving.trained_model import ModelAddress


@dataclass(frozen=True)
class FrozenSpec(NetworkSpec):
    def new_network(self):
        network = super().new_network()
        for parameter in list(network.parameters())[:-2]:
            parameter.requires_grad_(False)
        return network


class FrozenKind(BuiltinKind):
    baseline = "a guess"

    def spec(self, data, blocks, refit):
        return FrozenSpec(**vars(super().spec(data, blocks, refit)))


class FrozenAddress(ModelAddress):
    def open(self, *arguments):
        model = super().open(*arguments)
        model.is_frozen = True
        return model
