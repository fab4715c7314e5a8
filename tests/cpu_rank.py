"""A launch script under which accelerate really shards on a CPU, where it would choose DDP."""

import os

from accelerate.state import AcceleratorState, DistributedType

from secot.cli import main

initialise = AcceleratorState.__init__


def initialise_with_fsdp(self, *arguments, fsdp_plugin=None, **options):
    initialise(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
    fsdp_plugin = fsdp_plugin or self.__dict__.get("fsdp_plugin")
    if self.distributed_type == DistributedType.MULTI_CPU and fsdp_plugin:
        self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin


if os.environ.get("ACCELERATE_USE_FSDP") == "true":
    AcceleratorState.__init__ = initialise_with_fsdp
if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # Use gloo, and compile nothing.
main()
