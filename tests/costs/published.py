"""The published sizes of the models that the shipped configs name, so that no test needs the Hub."""

from transformers import AutoConfig


def _sizes(model_type, width, intermediate, depth, heads, key_heads, vocab_size, tied):
    return {
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 128,
        "vocab_size": vocab_size,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 262144 if model_type == "ministral3" else 32768,
    }


SIZES = {
    "Qwen/Qwen3-0.6B": _sizes("qwen3", 1024, 3072, 28, 16, 8, 151936, True),
    "Qwen/Qwen2.5-1.5B": _sizes("qwen2", 1536, 8960, 28, 12, 2, 151936, True),
    "Qwen/Qwen3-4B": _sizes("qwen3", 2560, 9728, 36, 32, 8, 151936, True),
    "Qwen/Qwen3-8B": _sizes("qwen3", 4096, 12288, 36, 32, 8, 151936, False),
    "mistralai/Ministral-3-3B-Base-2512": _sizes("ministral3", 3072, 9216, 26, 32, 8, 131072, True),
    "mistralai/Ministral-3-8B-Base-2512": _sizes("ministral3", 4096, 14336, 34, 32, 8, 131072, False),
}


def write_configs(folder):
    """In `folder`, each model's name is then a local folder with a config.json and nothing else."""
    for name, sizes in SIZES.items():
        config = AutoConfig.for_model(**sizes)
        if sizes["model_type"] == "ministral3":
            config = AutoConfig.for_model("mistral3", text_config=config)
        config.save_pretrained(folder / name)
