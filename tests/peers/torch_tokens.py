"""Prints PyTorch's greedy answer to a prompt: `torch_tokens.py SNAPSHOT COUNT PROMPT`."""

import json
import sys

import transformers


def main() -> None:
    snapshot, count, prompt = sys.argv[1:]
    has_encoder = transformers.AutoConfig.from_pretrained(snapshot).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(snapshot, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot)
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    given = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**given, max_new_tokens=int(count), do_sample=False)[0].tolist()
    print(json.dumps(tokens[1 if has_encoder else given["input_ids"].shape[1] :]))


if __name__ == "__main__":
    main()
