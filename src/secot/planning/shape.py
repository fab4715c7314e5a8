"""The few numbers of a model that decide what it costs."""

from typing import Any, NamedTuple, Self

from secot.models.architectures import cache_entries
from secot.models.checkpoints import context_of

GIB = 2**30


class Shape(NamedTuple):
    parameters: int
    table_parameters: int
    """In the embedding and the output head."""
    matrix_sides: int
    """Rows plus columns, summed over the layers' matrices. LoRA has this many per unit of rank."""
    layers: int
    width: int
    cache_bytes: int
    """Of one token's keys and values, in 16 bits."""
    context: int
    stored_bytes: int
    """Of one parameter in the model's files."""

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool = False) -> Self:
        import torch
        from transformers import AutoModelForCausalLM

        stored_bytes = (config.dtype or torch.float32).itemsize
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        matrices = [p for p in model.parameters() if p.ndim == 2 and p not in tables]
        text = config.get_text_config()
        return cls(
            parameters=model.num_parameters(),
            table_parameters=sum(table.numel() for table in tables),
            matrix_sides=sum(sum(matrix.shape) for matrix in matrices),
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            cache_bytes=2 * cache_entries(config),
            context=context_of(config),
            stored_bytes=stored_bytes,
        )
