"""A launch script under which ranks on a CPU take the branches that ranks on GPUs take.

accelerate is told that it has several GPUs, and then derives its state as it does on CUDA.
"""

import os

from accelerate.state import DistributedType, PartialState
from transformers import PreTrainedModel
from trl.trainer import utils

from secot.cli import main

initialise, load = PartialState.__init__, PreTrainedModel.from_pretrained.__func__


def initialise_as_on_cuda(self, *arguments, **options):
    initialise(self, *arguments, **options)
    if self.distributed_type == DistributedType.MULTI_CPU:
        self.distributed_type = DistributedType.MULTI_GPU


class OnCuda:
    """What TRL's loader asks before it spreads a model over every GPU that a rank can see."""

    class device:
        type = "cuda"


def load_on_one_device(cls, *arguments, device_map=None, **options):
    assert device_map != "auto"
    return load(cls, *arguments, **options)


PartialState.__init__ = initialise_as_on_cuda
PreTrainedModel.from_pretrained = classmethod(load_on_one_device)
utils.PartialState = OnCuda
os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # DDP on a CPU takes no device ids.
if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # Use gloo, and compile nothing.
if __name__ == "__main__":
    main()
