import itertools
import json
import shutil
from collections import Counter
from types import SimpleNamespace

import huggingface_hub.constants
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_datasets import edit_json, own_cache, write_shoes, write_shoes_annotations  # noqa: F401
from tiny_models import IMAGE_SIZE, write_tiny_blip2
from torch.nn.functional import normalize, scaled_dot_product_attention
from transformers import AutoTokenizer, Blip2ForImageTextRetrieval

from conesep_course.studies.ablations import ConeSepNoDropout
from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib.backbones.base import Backbone
from conesep_lib.backbones.cache import FeatureCache
from conesep_lib.composers import build_composer, qformer
from conesep_lib.datasets.files import inspect_files
from conesep_lib.methods.baselines import InfoNCE

CPU = torch.device("cpu")
TOPS, BOTTOMS = ("red", "green", "blue", "yellow"), ("black", "white", "magenta", "cyan")
TEXTS = ["make the top red", "is blue", "has no green and is black instead of white"]


@pytest.fixture
def folder(tmp_path):
    write_tiny_blip2(tmp_path / "blip2")
    return tmp_path / "blip2"


@pytest.fixture
def config(tmp_path, folder):
    root = write_shoes(tmp_path / "data")
    return Config(dataset="shoes", data_root=root, backbone=f"blip2:{folder}", batch_size=6, epochs=2, device="cpu")


def load(folder):
    return Backbone(f"blip2:{folder}", 0).load(CPU)


def pretrained_composer(encoder):
    composer = build_composer(json.loads(json.dumps(encoder.composer_spec())))
    composer.load_state_dict(encoder.composer_weights())
    return composer.eval()


def write_flags(root):
    """Flags of two colours. A text names the new top, so the bottom must be read from the reference."""
    flags = list(itertools.product(TOPS, BOTTOMS))
    (root / "womens_flags/0").mkdir(parents=True)
    names, triplets = {"train": [], "eval": []}, []
    for seed, part in enumerate(names):
        grain = np.random.default_rng(seed)
        for top, bottom in flags:
            name = f"{part}-{top}-{bottom}.png"
            flag = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), bottom)
            flag.paste(top, (0, 0, IMAGE_SIZE, IMAGE_SIZE // 2))
            pixels = np.asarray(flag) + grain.normal(0, 10, (IMAGE_SIZE, IMAGE_SIZE, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / "womens_flags/0" / name)
            names[part].append(name)
            triplets += [(name, f"top {new}", f"{part}-{new}-{bottom}.png") for new in TOPS if new != top]
    write_shoes_annotations(root, names["train"], names["eval"], triplets * 4)
    return root


@pytest.mark.slow
def test_it_learns_to_use_both_image_and_text_and_can_search(tmp_path, config):
    root = write_flags(tmp_path / "flags")
    backbone = write_tiny_blip2(tmp_path / "quick", query_tokens=4, dropout=0.0)
    recipe = {"method": "infonce", "sigma": 0, "batch_size": 16, "epochs": 10, "learning_rate": 5e-3}
    experiment = prepare(config.replace(data_root=root, backbone=backbone, **recipe))
    before = experiment.evaluate(experiment.trainer().composer).recall["R@1"]
    run = load_run(train(experiment).path, "cpu")
    # The text alone leaves four flags to choose from, and the reference alone three.
    assert before < 30 and run.metrics["recall"]["R@1"] > 70
    assert experiment.evaluate(run.composer).recall == run.metrics["recall"]

    matches = run.search(root / "womens_flags/0/eval-red-cyan.png", "top green", root, top=2)
    assert {match.path.name for match in matches} == {"train-green-cyan.png", "eval-green-cyan.png"}


@pytest.mark.slow
def test_conesep_learns_once_the_qformer_is_pretrained(tmp_path, config):
    backbone = write_tiny_blip2(tmp_path / "quick", query_tokens=4, dropout=0.0)
    recipe = {"sigma": 0, "batch_size": 16, "epochs": 15, "warmup_epochs": 2, "learning_rate": 5e-3}
    experiment = prepare(config.replace(data_root=write_flags(tmp_path / "flags"), backbone=backbone, **recipe))
    pretrained = experiment.replace(method="infonce", epochs=2).trainer().fit().composer
    pretrained.negative_prompt.data.copy_(pretrained.prompt)
    trainer = experiment.trainer()
    trainer.composer.load_state_dict(pretrained.state_dict())
    before, after = (experiment.evaluate(c).recall["R@1"] for c in (pretrained, trainer.fit().composer))
    assert after > max(70, before + 20)


def test_target_features_equal_the_stock_models(config, folder):
    experiment = prepare(config)
    pictures = [Image.open(path) for path in experiment.dataset.images.paths]
    with_pillow = getattr(transformers, "BlipImageProcessorPil", transformers.BlipImageProcessor)  # by its version
    processor = with_pillow(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})
    pixels = processor(pictures, return_tensors="pt").pixel_values
    stock = Blip2ForImageTextRetrieval.from_pretrained(folder)
    expected = stock(pixels, torch.tensor([[2, 3]])).image_embeds  # [16, 32, D]
    assert expected.std(0).mean() > 0.01  # or equal features would prove nothing

    composer = experiment.trainer().composer.eval()
    from_cache = composer.target(experiment.features.images[torch.arange(16)])
    torch.testing.assert_close(from_cache, expected, atol=5e-4, rtol=0)  # half precision

    first_release = Backbone(config.backbone, 0, version=1).load(CPU)
    found = pretrained_composer(first_release).target(first_release.encode_pixels(pixels).float())
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


def test_the_vits_last_norm_is_trained_and_punctuation_is_dropped(config, folder):
    trainer = prepare(config).trainer()
    before = trainer.composer.image_scale.clone()
    assert before.std() > 0.1 and not trainer.fit().composer.image_scale.equal(before)
    first, second = load(folder).encode_texts(['is "red" (top).', "is red top"])
    assert first.equal(second)


def test_the_composed_query_equals_the_stock_model_by_hand(folder):
    stock, tokenizer = Blip2ForImageTextRetrieval.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    pixels = torch.randn(3, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(0))

    def by_hand(image, text):
        """One at a time, so with no padding. The matching head feeds the Q-Former queries and text together."""
        words = tokenizer(text, return_tensors="pt")
        output = stock(image[None], words.input_ids, words.attention_mask, use_image_text_matching_head=True)
        return normalize(stock.text_projection(output.text_model_output.last_hidden_state[:, 32]))[0]

    encoder = load(folder)
    composer, tokens = pretrained_composer(encoder), stock.vision_model(pixels).last_hidden_state
    tokens = (tokens - composer.image_shift) / composer.image_scale  # as they are cached, without rounding
    ids = encoder.encode_texts(TEXTS).long()
    query, negative = composer.query_and_negative(tokens, ids)
    expected = torch.stack([by_hand(image, text) for image, text in zip(pixels, TEXTS, strict=True)])
    torch.testing.assert_close(query, expected)
    torch.testing.assert_close(negative, expected)  # its prompt starts as a copy
    for other in (composer.query(tokens.roll(1, 0), ids), composer.query(tokens, ids.roll(1, 0))):
        assert (other - query).norm(dim=1).min() > 1e-2

    with torch.no_grad():
        composer.negative_prompt.neg_()
        stock.query_tokens.neg_()
    same_query, negative = composer.query_and_negative(tokens, ids)
    torch.testing.assert_close(same_query, query)
    torch.testing.assert_close(negative[0], by_hand(pixels[0], TEXTS[0]))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_layers_run_again_only_if_memory_is_short_and_the_gradients_are_the_same(config, precision, monkeypatch):
    experiment = prepare(config.replace(precision=precision))

    def step(checkpointing):
        trainer, calls = experiment.trainer(), Counter()
        monkeypatch.setattr(qformer, "free_memory", lambda device: 0 if checkpointing else 1e9)
        for index, layer in enumerate(trainer.composer.qformer.encoder.layer):
            layer.attention.output.register_forward_hook(lambda *_, index=index: calls.update([index]))
        torch.manual_seed(0)  # dropout is on, and must fall the same way when it is computed again
        sum(trainer.model.train()(experiment.data.batch(torch.arange(6))).values()).backward()
        return calls, {name: weights.grad for name, weights in trainer.composer.named_parameters()}

    (calls, gradients), (plain_calls, plain_gradients) = step(True), step(False)
    assert plain_calls == {0: 2, 1: 2}  # Fc with Fneg, and Ft
    assert calls == {0: 4, 1: 4}
    assert all(gradient is not None for gradient in gradients.values())
    assert gradients["negative_prompt"].any() and gradients["word_embeddings.weight"].any()
    torch.testing.assert_close(gradients, plain_gradients)


def test_the_gradients_are_those_of_one_stock_pass_for_each_prompt(config):
    experiment = prepare(config)
    composer, batch = experiment.trainer().composer.eval(), experiment.data.batch(torch.arange(6))
    with torch.no_grad():
        composer.negative_prompt.neg_()

    def stock(prompt, image, with_text):
        tokens, seen = prompt.expand(6, -1, -1), torch.ones(6, 32, dtype=torch.bool)
        if with_text:
            words = composer.word_embeddings(batch.text) + composer.position_embeddings.weight[:32]
            tokens, seen = torch.cat([tokens, words], 1), torch.cat([seen, batch.text != composer.padding_id], 1)
        image = image * composer.image_scale + composer.image_shift
        found = composer.qformer(tokens, 32, seen, image).last_hidden_state
        found = composer.text_projection(found[:, 32]) if with_text else composer.vision_projection(found)
        return normalize(found, dim=-1)

    ours = [*composer.query_and_negative(batch.reference, batch.text), composer.target(batch.target)]
    expected = [stock(prompt, batch.reference, True) for prompt in (composer.prompt, composer.negative_prompt)]
    expected.append(stock(composer.prompt, batch.target, False))
    torch.testing.assert_close(ours, expected)
    pulls = [torch.randn(each.shape, generator=torch.Generator().manual_seed(0)) for each in ours]
    gradients = (torch.autograd.grad(vectors, list(composer.parameters()), pulls) for vectors in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_attention_never_goes_to_cudnn_even_when_it_is_computed_again(config, monkeypatch):
    experiment = prepare(config)
    composer = experiment.trainer().composer
    composer.recomputes = True
    allowed = []

    def watched(*arguments):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return scaled_dot_product_attention(*arguments)

    monkeypatch.setattr(qformer, "scaled_dot_product_attention", watched)
    batch = experiment.data.batch(torch.arange(6))
    composer.query(batch.reference, batch.text).sum().backward()
    assert allowed == [False] * 6 and torch.backends.cuda.cudnn_sdp_enabled()


def test_tokens_stay_in_half_precision_except_for_a_users_own_method(config):
    class Mine(InfoNCE):
        pass

    for method, dtype in (("infonce", torch.float16), (Mine, torch.float32)):
        trainer, seen = prepare(config.replace(method=method)).trainer(), set()
        trainer.method.register_forward_pre_hook(
            lambda _, inputs, seen=seen: seen.update([inputs[1].reference.dtype, inputs[1].target.dtype])
        )
        trainer.train_epoch()
        assert seen == {dtype} and trainer.data.batch(torch.arange(2)).target.dtype == torch.float32


def test_the_dropout_study_turns_off_the_qformers_too(config, folder):
    edit_json(folder / "config.json", lambda saved: saved["qformer_config"].update(attention_probs_dropout_prob=0.5))
    experiment = prepare(config)
    batch = experiment.data.batch(torch.arange(6))
    for variant, agree in ((None, False), (ConeSepNoDropout, True)):
        composer = experiment.trainer(variant=variant).composer.train()
        assert composer.query(batch.reference, batch.text).equal(composer.query(batch.reference, batch.text)) == agree


def test_it_trains_in_bf16(config):
    experiment = prepare(config.replace(precision="bf16", warmup_epochs=1))
    run, dtypes = train(experiment), set()
    assert [list(epoch["losses"])[-1] for epoch in run.history] == ["inter", "unlearning"]
    composer, batch = run.composer, experiment.data.batch(torch.arange(6))
    hook = composer.text_projection.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    rounded = composer.query(batch.reference, batch.text)
    hook.remove()
    assert dtypes == {torch.bfloat16} and rounded.dtype == torch.float32
    composer.bf16 = False
    torch.testing.assert_close(rounded, composer.query(batch.reference, batch.text), atol=0.03, rtol=0)


@pytest.mark.parametrize("method", ["tme", "sprc", "habit", "intent", "conesep_release", "conesep_plus"])
def test_other_methods_take_tokens_too(config, method):
    trainer = prepare(config.replace(method=method, warmup_epochs=1)).trainer()
    before = trainer.composer.text_projection.weight.clone()
    assert trainer.fit().judge().trust.isfinite().all()
    assert not trainer.composer.text_projection.weight.equal(before)


def test_a_run_folder_holds_its_whole_composer(config, folder, tmp_path):
    experiment = prepare(config)
    run = train(experiment)
    assert str(tmp_path) not in json.dumps(experiment.composer_spec)
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "cache")
    assert experiment.evaluate(load_run(run.path, "cpu").composer).recall == run.metrics["recall"]


def test_tokens_are_cached_in_half_precision_and_used_without_the_model(config, tmp_path, monkeypatch):
    prepare(config)
    (shard,) = (tmp_path / "cache").rglob("images/*.safetensors")
    rows = load_file(shard)["rows"]
    assert (rows.dtype, rows.shape) == (torch.float16, (16, 5, 24))
    monkeypatch.delattr(Backbone, "load")
    assert train(prepare(config)).finished


def test_too_little_disk_is_refused_before_anything_is_stored(config, tmp_path, monkeypatch):
    needed = 16 * 5 * 24 * 2  # images × tokens × width × bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(ConeSepError, match="GB of disk.*CONESEP_CACHE"):
        prepare(config)
    assert not list((tmp_path / "cache").rglob("images/*.safetensors"))


def test_texts_are_32_tokens_whatever_the_batch(folder):
    encoder = load(folder)
    texts = ["", "red " * 30, "red " * 31, "[PAD] [SEP]"]
    ids = torch.cat([encoder.encode_texts([text]) for text in texts])
    assert ids.shape == (4, 32) and torch.equal(ids, encoder.encode_texts(texts))
    assert encoder.overflows(texts).tolist() == [False, False, True, False]
    assert (ids == encoder.tokenizer.sep_token_id).sum(1).tolist() == [1, 1, 1, 1]


def test_the_spelling_of_spaces_and_accents_does_not_matter(folder):
    plain, other = load(folder).encode_texts(["is réd", "is\N{NO-BREAK SPACE}re\N{COMBINING ACUTE ACCENT}d"])
    assert torch.equal(plain, other)


def test_pictures_are_padded_to_five_by_four_then_cropped(folder, tmp_path):
    tall = Image.frombytes("RGB", (16, 40), np.random.default_rng(0).bytes(16 * 40 * 3))
    by_hand = Image.new("RGB", (32, 40), "white")
    by_hand.paste(tall, (8, 0))
    paths = {name: tmp_path / f"{name}.png" for name in ("tall", "by_hand")}
    tall.save(paths["tall"])
    by_hand.crop((0, 4, 32, 36)).save(paths["by_hand"])
    tokens = FeatureCache(Backbone(f"blip2:{folder}", 0), CPU).images(inspect_files(paths, "error")[0])[torch.arange(2)]
    torch.testing.assert_close(tokens[0], tokens[1])


def test_a_configuration_that_omits_the_text_layers_still_gets_them(folder):
    expected = load(folder).composer_weights()
    edit_json(folder / "config.json", lambda file: file["qformer_config"].pop("use_qformer_text_input"))
    torch.testing.assert_close(load(folder).composer_weights(), expected)


@pytest.mark.parametrize("lost", ["query_tokens", "text_projection.weight", "vision_model.post_layernorm.weight"])
def test_missing_weights_are_an_error(folder, lost):
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items() if name != lost}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConeSepError, match=f"lacks 1 tensors .* such as {lost}.*-p backbone small"):
        load(folder)


def test_pickled_weights_are_not_read(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConeSepError, match="only .bin weights"):
        load(folder)


@pytest.mark.parametrize(("files", "message"), [("tokenizer*", "no tokenizer files"), ("config.json", "config.json")])
def test_a_folder_that_lacks_a_file_is_an_error(folder, files, message):
    for path in folder.glob(files):
        path.unlink()
    with pytest.raises(ConeSepError, match=message):
        load(folder)


def test_a_failed_download_suggests_small(config, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(ConeSepError, match="(?s)could not load the weights of 'blip2'.*-p backbone small"):
        prepare(config.replace(backbone="blip2"))
