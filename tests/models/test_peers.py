"""Published weights give the logits of the libraries that published them."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

import jaxnet as jn

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_resnet_matches_timm(name):
    import timm
    import torch

    images = np.stack([image[100:324, 200:424] for image in load_sample_images().images])
    peer = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    normalised = (images / 255 - peer.pretrained_cfg["mean"]) / peer.pretrained_cfg["std"]
    with torch.no_grad():
        expected = peer(torch.tensor(normalised).float().permute(0, 3, 1, 2)).numpy()
    model, params = jn.models.pretrained(name)
    with jax.default_matmul_precision("highest"):
        difference = np.abs(jax.jit(model.apply)(params, images, model.init_buffers(images)) - expected).max()
    print(f"{name}: largest difference {difference:.1e}")
    assert difference < 1e-3


def test_distilgpt2_matches_transformers():
    import torch
    import transformers

    name, text = "distilbert/distilgpt2", "The quick brown fox, café and all, jumps over the"
    tokenizer = jn.models.tokenizer(name)
    ids = tokenizer.encode(text)
    assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    assert tokenizer.decode(ids) == text
    peer, peer_ids = transformers.AutoModelForCausalLM.from_pretrained(name).eval(), torch.tensor(ids[None]).long()
    with torch.no_grad():
        expected, written = peer(peer_ids).logits.numpy(), peer.generate(peer_ids, max_new_tokens=8, do_sample=False)
    model, params = jn.models.pretrained(name)
    with jax.default_matmul_precision("highest"):
        difference = np.abs(jax.jit(model.apply)(params, ids[None]) - expected).max()
        assert jn.models.sample(model, params, ids, 8, temperature=0).tolist() == written[0].tolist()
    print(f"{name}: largest difference {difference:.1e}")
    assert difference < 1e-3
