"""Makes the library's `padded_attention` an attention implementation of transformers.

register(fusecache.load("dist/kernels.fcb"))
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="fusecache")
"""

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function


def kept_keys(batch_size, q_length, q_offset, mask_function, attention_mask, device, **_):
    """Which of the keys so far are no padding. The kernel makes the causal mask itself."""
    if mask_function is not causal_mask_function:
        raise NotImplementedError("padded_attention has only the plain causal mask")
    keys = int(q_offset) + q_length
    if attention_mask is None:
        return torch.ones(batch_size, keys, dtype=torch.bool, device=device)
    return attention_mask[:, :keys].bool()


def register(kernels, name="fusecache"):
    def attend(module, query, key, value, attention_mask, scaling, dropout=0.0, softcap=None, s_aux=None, **_):
        if dropout or softcap is not None or s_aux is not None:
            raise NotImplementedError("padded_attention has no dropout, soft cap or sinks")
        keys = attention_mask.shape[1]  # a static cache is longer
        return kernels.padded_attention(query, key[:, :, :keys], value[:, :, :keys], attention_mask, scaling), None

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, kept_keys)  # without this, transformers passes no mask and says nothing
