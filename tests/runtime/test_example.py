import importlib.util
import inspect
import runpy

import pytest
import torch

import fusecache
from tests.support import DEVICE, library_of

from .support import ROOT


def test_the_llama_example_checks_its_logits(monkeypatch, capsys):
    pytest.importorskip("transformers")
    spec = importlib.util.spec_from_file_location("llama", ROOT / "examples" / "llama.py")
    llama = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(llama)
    kernels = fusecache.emulate(ROOT / "specs", only=llama.KERNELS)
    monkeypatch.setattr(fusecache, "emulate", lambda specs, only: kernels)
    arguments = ["--emulate", str(ROOT / "specs"), "--layers", "2"]
    assert llama.main(arguments) == 0
    assert "the logits agree" in capsys.readouterr().out
    # Two norms in each layer and the last, a rotation and a SwiGLU in each layer; for a prompt and three tokens.
    assert kernels.rmsnorm.backend.driver.launch_count >= (5 + 2 + 2) * 4
    monkeypatch.setattr(llama.Rotary, "rotate", lambda *_: None)
    assert llama.main(arguments) == 1


@pytest.mark.parametrize("is_static", [False, True])
def test_a_kernel_as_the_attention_of_transformers_heeds_padding_and_the_cache(is_static):
    transformers = pytest.importorskip("transformers")
    kernels = library_of((ROOT / "specs/fused_attention.toml").read_text(), only="padded_attention")
    runpy.run_path(ROOT / "examples/transformers_attention.py")["register"](kernels)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, head_dim=128, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16).eval()
    tokens, mask = torch.randint(0, 50, (2, 12), device=DEVICE), torch.ones(2, 12, dtype=torch.long, device=DEVICE)
    mask[1, :7] = 0
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def last_logits(implementation, mask):
        model.set_attn_implementation(implementation)
        cache = transformers.StaticCache(config, 20) if is_static else transformers.DynamicCache()
        with torch.no_grad():
            steps = [model(tokens[:, a:b], mask[:, :b], **{keyword: cache}) for a, b in ((0, 9), (9, 11), (11, 12))]
        return torch.stack([step.logits[:, -1].float() for step in steps])

    expected = last_logits("eager", mask)
    error, unmasked = ((last_logits("fusecache", one) - expected).norm() / expected.norm() for one in (mask, mask | 1))
    assert error < 0.03 and unmasked > 0.3
