"""The table of quantisation methods."""

from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.quant.four_bit.method import FourBitMethod
from vattn.workers.layers.quant.fp8 import Fp8Method
from vattn.workers.layers.quant.unquantized import QuantMethod
from vattn.workers.shard import Shard
from vattn.workers.spec.worker_config import WorkerConfig

METHODS: tuple[type[QuantMethod], ...] = (FourBitMethod, Fp8Method, QuantMethod)  # the first that takes a model


def choose_method(config: WorkerConfig, weights: Weights, shard: Shard) -> QuantMethod:
    return next(method for each in METHODS if (method := each.for_model(config, weights, shard)))
