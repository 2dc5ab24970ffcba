"""Loading and saving, on tiny checkpoints that transformers wrote (see make_checkpoints.py)."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jaxnet as jn
from jaxnet import models, nn

STORED = Path(__file__).with_name("checkpoints")
BERT, LLAMA = STORED / "BertForSequenceClassification", STORED / "LlamaForCausalLM"
RESNET, ROBERTA = STORED / "ResNetForImageClassification", STORED / "RobertaForMaskedLM"


def case(folder):
    given = load_file(folder / "case.safetensors")
    if "images" in given:
        return given["images"], given["output"]
    ids = {"ids": given["ids"], "types": given["types"]} if "types" in given else given["ids"]
    return nn.Padded(ids, given["mask"]), given["output"]


def tensors(folder):
    return {name: value for path in folder.glob("model*.safetensors") for name, value in load_file(path).items()}


def changed(folder, target, **settings):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return target


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_a_checkpoint_gives_transformers_output_and_is_saved_as_it_came(folder, tmp_path, same):
    (model, params), (x, expected) = models.pretrained(folder), case(folder)
    np.testing.assert_allclose(jax.jit(model.apply)(params, x, model.init_buffers(x)), expected, atol=1e-4)
    assert model.labels == (("ant", "bee", "wasp") if "Classification" in folder.name else ())
    models.save_pretrained(tmp_path, model, params)
    same(tensors(tmp_path), jax.tree.map(lambda value: value.astype(float), tensors(folder)))
    saved, original = (json.loads((each / "config.json").read_text()) for each in (tmp_path, folder))
    assert saved | {"label2id": None} == original | {"dtype": "float32", "label2id": None}


def test_features_are_what_the_head_reads_on_whichever_side_the_padding_is():
    (x, expected), head = case(BERT), models.pretrained(BERT)[1]["head"]
    model, params = models.pretrained(BERT, classes=0)
    features = jax.jit(model.apply)(params, jax.tree.map(lambda rows: np.stack([rows[0], np.roll(rows[1], 2)]), x))
    np.testing.assert_allclose(features @ head["kernel"] + head["bias"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("folder", "options", "shape"),
    [
        (ROBERTA, {"classes": 0}, (2, 4)),
        (ROBERTA, {"classes": 0, "per_token": True}, (2, 6, 4)),
        (STORED / "DistilBertForTokenClassification", {"classes": 5}, (2, 6, 5)),
        (STORED / "Dinov2ForImageClassification", {"classes": 0}, (2, 8)),
    ],
)
def test_the_shape_of_features_and_new_heads(folder, options, shape):
    model, params = models.pretrained(folder, **options)
    assert jax.eval_shape(model.apply, params, case(folder)[0]).shape == shape


def test_a_new_head_is_float32_beside_bfloat16_and_is_saved_with_its_labels(tmp_path, same):
    model, params = models.pretrained(ROBERTA, classes=["no", "yes"], dtype=jnp.bfloat16)
    for name, own in params.items():
        assert {leaf.dtype.name for leaf in jax.tree.leaves(own)} == {"float32" if name == "head" else "bfloat16"}
    models.save_pretrained(tmp_path, model, params)
    again, loaded = models.pretrained(tmp_path)
    assert again.labels == ("no", "yes") and again.config["architectures"] == ["RobertaForSequenceClassification"]
    same(loaded, jax.tree.map(lambda leaf: np.asarray(leaf, "f"), params))


def test_trained_statistics_must_be_given_and_are_saved(tmp_path, same):
    model, params = models.pretrained(RESNET)
    params, buffers = jax.tree.map(lambda leaf: np.asarray(leaf) + 1, (params, model.init_buffers(case(RESNET)[0])))
    with pytest.raises(ValueError, match="buffers=state.buffers"):
        models.save_pretrained(tmp_path, model, params)
    models.save_pretrained(tmp_path, model, jn.Weights(params, buffers))
    name = "resnet.embedder.embedder.normalization.running_var"
    same(tensors(tmp_path)[name], tensors(RESNET)[name] + 1)


def test_trained_norms_are_not_frozen_with_the_published_statistics():
    model, params = models.pretrained(RESNET)
    model, params = nn.Sequential(body=model), {"body": params}
    x, optimizer = np.zeros((2, 32, 32, 3), np.uint8), optax.sgd(0.1)
    objective, batch = jn.supervised(model, jn.losses.cross_entropy), (x, np.zeros(2, int))
    trained = jax.tree.map(lambda leaf: np.asarray(leaf) + 0.01, params)
    with pytest.raises(ValueError, match=r"body/stage_1.* is frozen and has been trained"):
        jn.fit(objective, trained, optimizer, [batch], freeze="!body/head")
    step = jn.make_step(objective, optimizer, freeze="!body/head")
    step.check_start(jn.TrainState.create(trained, optimizer, model.init_buffers(x)), batch)
    for dtype in (np.float32, jnp.bfloat16):
        step.check_start(
            jn.TrainState.create(jax.tree.map(lambda a, t=dtype: np.asarray(a, t), params), optimizer), batch
        )


def test_a_replaced_head_loses_the_checkpoints_labels():
    model, params = models.pretrained(RESNET, classes=["cat", "dog"])
    assert nn.lora(model, params, jax.random.key(0))[0].labels == ("cat", "dog")
    assert nn.replace(model, "head", nn.Remat).labels == ("cat", "dog")
    assert nn.replace(model, "head", lambda old: nn.Dense(2)).labels == ("LABEL_0", "LABEL_1")
    assert nn.replace(model, "head", lambda old: nn.Dense(1)).labels == ("LABEL_0",)
    assert nn.replace(model, "head", lambda old: jnp.tanh).labels == ()


def test_only_what_the_configuration_describes_is_saved(tmp_path):
    model, params = models.pretrained(LLAMA)
    adapted = nn.lora(model, params, jax.random.key(0), rank=1, where="*/query")
    refused = {
        "merge_lora": adapted,
        "block_0/mlp/gated/activation": (nn.replace(model, "*/activation", lambda _: jax.nn.relu), params),
        "do not fit": (model, params | {"norm": {}}),
        "pass it alone": (nn.Sequential(body=model), {"body": params}),
    }
    for message, arguments in refused.items():
        with pytest.raises((ValueError, TypeError), match=message):
            models.save_pretrained(tmp_path, *arguments)
    assert not list(tmp_path.iterdir())
    merged, weights = nn.merge_lora(*adapted)
    models.save_pretrained(tmp_path, nn.replace(merged, "block_0", nn.Remat), weights)


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [
        (BERT, {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        (BERT, {"is_decoder": True}, "is_decoder"),
        (BERT, {"hidden_act": "mish"}, "hidden_act='mish'"),
        (BERT, {"architectures": ["BertForMultipleChoice"]}, "classifier.bias.*classes=N"),
        (LLAMA, {"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"tie_word_embeddings": False}, "lacks 'lm_head.weight'"),
        (STORED / "Qwen2ForCausalLM", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        (STORED / "Dinov2ForImageClassification", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        (RESNET, {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(tmp_path, folder, settings, message):
    with pytest.raises(ValueError, match=message):
        models.pretrained(changed(folder, tmp_path, **settings))


def test_old_names_load_and_the_tokenizer_is_saved_too(tmp_path, same):
    old = {name.replace("Norm.weight", "Norm.gamma"): value for name, value in tensors(BERT).items()}
    source = changed(BERT, tmp_path / "old")
    save_file(old | {"bert.embeddings.position_ids": np.arange(8)[None]}, source / "model.safetensors")
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nant\nbee\n")
    models.save_pretrained(tmp_path / "new", *models.pretrained(source))
    same(tensors(tmp_path / "new"), tensors(BERT))
    assert models.tokenizer(tmp_path / "new").encode("bee ant").tolist() == [2, 6, 5, 3]


def test_an_untied_decoder_has_its_own_bias(tmp_path, same):
    source, given = changed(ROBERTA, tmp_path / "in", tie_word_embeddings=False), tensors(ROBERTA)
    own = {"lm_head.decoder.weight": np.ones((9, 4), "f"), "lm_head.decoder.bias": np.arange(9, dtype="f")}
    save_file(given | own, source / "model.safetensors")
    model, params = models.pretrained(source)
    same(params["shift"]["bias"], own["lm_head.decoder.bias"])
    models.save_pretrained(tmp_path / "out", model, params)
    same({name: tensors(tmp_path / "out")[name] for name in own}, own)


def test_a_size_that_contradicts_the_weights_gives_no_output(tmp_path):
    source = changed(LLAMA, tmp_path, num_attention_heads=1, head_dim=8)
    with pytest.raises(ValueError, match="block_0/attend/attention/key"):
        model, params = models.pretrained(source)
        jax.eval_shape(model.apply, params, case(LLAMA)[0])


def test_params_follow_the_callers_settings_and_can_be_donated(same):
    with jax.enable_x64(True), jax.default_device(jax.devices()[-1]):
        kernel = models.pretrained(LLAMA, dtype=np.float64)[1]["tokens"]["kernel"]
    assert kernel.dtype == np.float64 and kernel.devices() == {jax.devices()[-1]}
    doubled = jax.jit(lambda kernel: 2 * kernel, donate_argnums=0)(models.pretrained(LLAMA)[1]["tokens"]["kernel"])
    same(doubled, 2 * tensors(LLAMA)["model.embed_tokens.weight"])


def test_prepare_resizes_the_shorter_side_and_keeps_the_middle(tmp_path):
    source = changed(RESNET, tmp_path)
    sizes = {"size": {"shortest_edge": 4}, "crop_size": {"height": 2, "width": 2}, "resample": 0}
    (source / "preprocessor_config.json").write_text(json.dumps(sizes))
    small = np.arange(24, dtype=np.uint8).reshape(4, 6)
    batch = models.pretrained(source)[0].prepare([small.repeat(2, 0).repeat(2, 1), small.T])
    assert batch[..., 2].tolist() == [[[8, 9], [14, 15]], [[8, 14], [9, 15]]]
