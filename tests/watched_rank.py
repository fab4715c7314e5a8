"""`cpu_rank.py`, with a note in rank-N.json of what would decide a GPU's and a node's memory."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path

import cpu_rank
import psutil
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from secot.training import grpo_start, grpo_trainer, sft_start, sharding

seen = defaultdict(list)


def watch(owner, name, before=lambda *_: None, after=lambda *_: None):
    real = getattr(owner, name)

    def watched(*arguments, **options):
        before(*arguments)
        result = real(*arguments, **options)
        after(*arguments)
        return result

    setattr(owner, name, watched)


def note_mapping(model, *_):
    maps = psutil.Process().memory_maps(grouped=False)
    spans = [[int(n, 16) for n in m.addr.split("-")] for m in maps if ".safetensors" in m.path]
    inside = (any(a <= p.data_ptr() < b for a, b in spans) for p in model.parameters())
    seen["mapped_when_sharded"].append(all(inside))


def described(model):
    layers = list(model.model.layers.parameters())
    sharded = all(isinstance(p, DTensor) for p in layers)
    return {"sharded": sharded, "types": sorted({str(p.dtype) for p in layers})}


def note_step(trainer, *_):
    states = [m._get_fsdp_state() for m in trainer.model.modules() if isinstance(m, FSDPModule)]
    groups = [state._fsdp_param_group for state in states if state._fsdp_param_group]
    held = [
        p.unsharded_accumulated_grad is not None or p.unsharded_param.grad is not None
        for group in groups
        for p in group.fsdp_params
    ]
    seen["unsharded_gradients"].append(sum(held))
    seen.update(policy=described(trainer.model), reference=described(trainer.ref_model))


watch(sharding, "shard", before=note_mapping)
watch(grpo_trainer.GuidedGrpoTrainer, "training_step", after=note_step)
watch(grpo_trainer, "set_seed", before=lambda seed: seen["seeds"].append(seed))
watch(grpo_start, "resumably", before=lambda _, share, *rest: seen.update(searched=len(share)))
watch(sft_start, "prepare", before=lambda *_: time.sleep(int(os.getenv("SLOW_PREPARE", "0"))))
cpu_rank.main()
Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
