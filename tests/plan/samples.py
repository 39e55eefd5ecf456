"""Configurations in the shape of well-known models, and seeded random command lines."""

import json
import random

from everyrank.plan.tables import GPUS, MODELS, PRESETS


def config(kind, vocabulary, width, hidden, layers, heads, kv_heads, **more):
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **more,
    }


LLAMA3 = config("llama", 128_256, 4096, 14_336, 32, 32, 8, rope_theta=500_000.0)
GEMMA_TEXT = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
QWEN2_TOWER = {"depth": 32, "embed_dim": 1280, "hidden_size": 3584}
CONFIGS = [
    LLAMA3,
    config("llama", 128_256, 8192, 28_672, 80, 64, 8, rope_parameters={"rope_theta": 5e5}),
    config("llama", 32_000, 2048, 5632, 22, 32, 4, max_position_embeddings=2048),
    config("llama", 128_256, 2048, 8192, 16, 32, 8, head_dim=64, tie_word_embeddings=True),
    config("llama", 1000, 512, 1400, 1, 8, None, attention_bias=True, mlp_bias=True),
    config("mistral", 131_072, 5120, 14_336, 40, 32, 8, head_dim=128),
    config("phi3", 32_064, 3072, 8192, 32, 32, 32),
    config("qwen2", 152_064, 3584, 18_944, 28, 28, 4),
    config("qwen3", 151_936, 1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", **GEMMA_TEXT}},
    config("mixtral", 32_000, 1024, 3584, 8, 16, 4, num_local_experts=6, sliding_window=1024),
    config("qwen2_moe", 151_936, 2048, 5632, 24, 16, 16, qkv_bias=False, mlp_only_layers=[]),
    config("gemma2", 256_000, 2304, 9216, 26, 8, 4),
    config("qwen2_5_vl", 152_064, 3584, 18_944, 28, 28, 4, sliding_window=512),
    LLAMA3 | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
    LLAMA3 | {"quantization_config": {"quant_method": "fp8"}},
    config("mixtral", 32_000, 1024, 3584, 8, 16, 4, quantization_config={"bits": 4}),
    config("qwen2_vl", 152_064, 3584, 18_944, 28, 28, 4, vision_config=QWEN2_TOWER),
]
OTHERS = {
    "gemma2-2b": config("gemma2", 256_000, 2304, 9216, 26, 8, 4, head_dim=256),
    "qwen1.5-moe": config("qwen2_moe", 151_936, 2048, 5632, 24, 16, 16),
}
#: What is refused, and words from the message.
REFUSED = [
    ({**LLAMA3, "model_type": "constructor"}, 'the architecture "constructor"'),
    ({"model_type": "new", "text_config": {"model_type": "new_text"}}, "Give its count of"),
    ({**LLAMA3, "model_type": "mixtral", "num_experts_per_tok": 9}, "more than the number"),
    ({**LLAMA3, "model_type": "mixtral", "num_local_experts": "8"}, "must be a whole number"),
    ({"peft_type": "LORA"}, '"model_type" is missing'),
    ([LLAMA3], "one object"),
    ({"model_type": "llama", "Hidden_Size": 64}, "missing: vocab_size, hidden_size"),
    ({**LLAMA3, "hidden_size": "4,096"}, '"hidden_size" must be a whole number'),
    ({**LLAMA3, "hidden_size": 4096.5}, "not 4096.5"),
    ({**LLAMA3, "hidden_size": None}, "not null"),
    ({**LLAMA3, "num_hidden_layers": True}, "not true"),
    ({**LLAMA3, "num_hidden_layers": 0}, "from 1 to 1,048,576, not 0"),
    ({**LLAMA3, "vocab_size": 2**40}, "from 1 to 1,048,576"),
    ({"text_config": LLAMA3, "vision_config": QWEN2_TOWER | {"depth": -1}}, '"depth" must be'),
    ({**LLAMA3, "num_key_value_heads": 5}, "must be a multiple"),
    ({**LLAMA3, "tie_word_embeddings": "false"}, "must be true or false"),
]


def loss_traffic(job, layout):
    """What a ring sends to all-reduce three float32 numbers for each token."""
    return 2 * (layout.tp - 1) / layout.tp * 12 * layout.local_batch(job) * job.context


def requests(count, seed):
    """Each has a ``model``, which is a preset or a configuration, and values for some flags."""
    draw = random.Random(seed)
    for _ in range(count):
        gpus = draw.choice([1, 2, 3, 4, 6, 8, 8, 12, 16, 32, 64, 512])
        request = {
            "model": draw.choice([*PRESETS, *CONFIGS, draw.choice(list(MODELS)), "13.5B"]),
            "gpu": draw.choice(list(GPUS)),
            "gpus": gpus,
        }
        optional = {
            "gpus_per_node": draw.choice([n for n in (1, 2, 3, 4, 8) if gpus % n == 0]),
            "batch": draw.choice([1, 7, gpus, 2 * gpus, 5 * gpus, 960, 1024]),
            "context": draw.choice([100, 512, 2048, 8192, 32_768, 131_072]),
            "precision": draw.choice(["auto", "fp16", "fp32"]),
            "optimizer": draw.choice(["adamw", "muon"]),
            "memory": draw.choice([11, 24, 31.5, 192]),
            "network": draw.choice([2.5, 25, 800]),
        }
        if draw.random() < 0.5:
            optional |= {"lora": draw.choice([0, 8, 64]), "trainer": "finetune"}
            if draw.random() < 0.3:
                request |= {"offload": True, "optimizer": "adamw"}
                del optional["optimizer"]
            optional |= {"host_memory": draw.choice([16, 100, 2000])}
            optional |= {"four_bit": True} if optional["lora"] else {}
        elif request["model"] in ("llama2-7b", "llama3-8b"):
            optional |= {"trainer": "language_model"}
        yield request | {key: value for key, value in optional.items() if draw.random() < 0.4}


def argv(request, folder):
    """The command line for a request. A configuration is written into ``folder``."""
    flags = dict(request)
    if not isinstance(model := flags.pop("model"), str):
        (folder / "config.json").write_text(json.dumps(model))
        model = str(folder)
    names = {f"--{key.replace('_', '-')}": value for key, value in flags.items()}
    return [model, *(name if value is True else f"{name}={value}" for name, value in names.items())]
