"""A tiny random instruction model with a byte-level vocabulary, so it has a token for any text."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ENGLISH = (
    "Tony Blair met Gordon Brown at the Bank of England on 15 May and paid $5 million for Apollo 11. "
    'The "red boat" did not sink, and 1,200 people from New York will cross in 3 days, Alan said in France.'
)
CHINESE = (
    "俄罗斯总统普京22日在莫斯科会见王明，宣布投入233.3万元建设《三号大桥》，"
    "十家企业和115人参加，比分没有改变。"
)
FRENCH = "Le télescope a été lancé hier soir depuis la base de Kourou, selon les responsables de la mission."
RUSSIAN = "Телескоп был запущен вчера вечером с космодрома. Полёт прошёл хорошо."

TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
GRANITE = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 32,
    "position_embedding_type": "rope",
    "mamba_n_heads": 4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2,
}


def causal_model(kind="granitemoehybrid", **changes):
    torch.manual_seed(0)
    own = GRANITE if kind == "granitemoehybrid" else {}
    config = transformers.AutoConfig.for_model(kind, **SIZES | own | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_instruction_model(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|text_end|>", "<|turn|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([ENGLISH, CHINESE], trainer)
    tokenizer.add_tokens(["<tool_call>"])  # a control token that is not marked as special
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|text_end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    causal_model().save_pretrained(folder)
    return str(folder)
