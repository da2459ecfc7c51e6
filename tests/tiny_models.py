"""Tiny models with random weights, saved as the real ones are. Each builder returns the `backbone` that names it."""

import json
from pathlib import Path
from string import ascii_letters

import torch
from safetensors.torch import save_file

IMAGE_SIZE = 32
CLIP_CONTEXT = 16
BLIP2_WORDS = [
    *("make", "the", "top", "bottom", "is", "and", "has", "no", "instead", "of"),
    *("red", "green", "blue", "yellow", "black", "white"),
]


def write_tiny_clip(folder, seed=0, **resizing):
    import open_clip

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model_config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": IMAGE_SIZE, "patch_size": 16, "width": 32, "head_width": 16, "layers": 1},
        "text_cfg": {"context_length": CLIP_CONTEXT, "width": 16, "heads": 2, "layers": 1},
    }
    preprocessing = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25], **resizing}
    config = {"model_cfg": model_config, "preprocess_cfg": preprocessing}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        save_file(open_clip.CLIP(**model_config).state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


def write_tiny_blip2(folder, seed=0, query_tokens=32, dropout=0.1):
    """To learn from random weights within seconds, it needs few query tokens and no dropout."""
    from transformers import BertTokenizer, Blip2Config, Blip2ForImageTextRetrieval

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *BLIP2_WORDS]
    # The ViT's default initialiser, 1e-10, would make every image look the same.
    sizes = {"intermediate_size": 64, "num_attention_heads": 2, "initializer_range": 0.2}
    config = Blip2Config(
        vision_config={"hidden_size": 24, "num_hidden_layers": 1, "image_size": IMAGE_SIZE, "patch_size": 16, **sizes},
        qformer_config={
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "vocab_size": len(vocabulary),
            "max_position_embeddings": 40,
            "use_qformer_text_input": True,
            "hidden_dropout_prob": dropout,
            "attention_probs_dropout_prob": 0.0,  # on a CPU it would cost more than all the rest
            **sizes,
        },
        num_query_tokens=query_tokens,
        image_text_hidden_size=16,
        initializer_range=0.1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Blip2ForImageTextRetrieval(config)
        torch.nn.init.normal_(model.query_tokens, std=0.1)  # they start as zeros, and so all alike
        for values in model.vision_model.post_layernorm.parameters():
            torch.nn.init.normal_(values, mean=values.mean().item(), std=0.2)
    model.save_pretrained(folder)
    words = {word: index for index, word in enumerate(vocabulary)}
    BertTokenizer(vocab=words, do_lower_case=True).save_pretrained(folder)
    return f"blip2:{folder}"


def write_tiny_hf_clip(folder):
    from transformers import BertTokenizer, CLIPConfig, CLIPImageProcessor, CLIPModel

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *BLIP2_WORDS]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {
        "vocab_size": len(vocabulary),
        "max_position_embeddings": CLIP_CONTEXT,
        "bos_token_id": 2,
        "eos_token_id": 3,
    }
    config = CLIPConfig(
        text_config=sizes | tokens,
        vision_config=sizes | {"image_size": IMAGE_SIZE, "patch_size": 16},
        projection_dim=16,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        CLIPModel(config).save_pretrained(folder)
    words = {word: index for index, word in enumerate(vocabulary)}
    inputs = ["input_ids", "attention_mask"]
    BertTokenizer(vocab=words, do_lower_case=True, model_input_names=inputs).save_pretrained(folder)
    CLIPImageProcessor(size={"shortest_edge": 40}, crop_size=IMAGE_SIZE, image_mean=[0.1, 0.2, 0.3]).save_pretrained(
        folder
    )
    return f"hf:{folder}"


def write_tiny_siglip2(folder, layers=1):
    """As Google's are: SigLIP's architecture, 256,000 tokens, and a tokenizer that keeps capitals."""
    from transformers import GemmaTokenizer, SiglipConfig, SiglipImageProcessor, SiglipModel

    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": layers, "num_attention_heads": 1}
    config = SiglipConfig(
        text_config=sizes | {"vocab_size": 256_000, "max_position_embeddings": 64},
        vision_config=sizes | {"image_size": IMAGE_SIZE, "patch_size": 16},
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        SiglipModel(config).save_pretrained(folder)
    tokens = {token: index for index, token in enumerate(["<pad>", "<eos>", "<bos>", "<unk>", "▁", *ascii_letters])}
    GemmaTokenizer(vocab=tokens, padding_side="right", model_input_names=["input_ids"]).save_pretrained(folder)
    SiglipImageProcessor(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}).save_pretrained(folder)
    return f"hf:{folder}"
