"""A tiny Llama with LoRA, in TRL's trainers. It downloads nothing."""

import random

import torch

WORDS = ["<pad>", "<end>", *"abcdefghijklmnopqrstuvwxyz"]


def make_trl_trainer(method, folder, lora=True, reward=None, **options):
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "a")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes)
    )
    draw = random.Random(0)
    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[method]
    data = {
        name: [" " + " ".join(draw.choices(WORDS[2:], k=5)) for _ in range(32)] for name in columns
    }
    extra = {}
    if method == "GRPO":
        options = {"num_generations": 2, "max_completion_length": 4} | options
        extra["reward_funcs"] = reward or (
            lambda completions, **_: [float(sum(map(ord, each)) % 7) for each in completions]
        )
    if lora:
        extra["peft_config"] = peft.LoraConfig(
            r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"
        )
    usual = {
        "per_device_train_batch_size": 4,
        "max_grad_norm": 1e-4,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    arguments = getattr(trl, f"{method}Config")(
        str(folder), use_cpu=True, bf16=False, report_to=[], disable_tqdm=True, **usual | options
    )
    return getattr(trl, f"{method}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(data),
        processing_class=tokenizer,
        **extra,
    )
