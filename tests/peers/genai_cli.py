"""onnxruntime-genai behind the part of `serigraph generate --raw --json` that is compared."""

import argparse
import json
import sys
import time

import onnxruntime_genai as genai


def answer(
    model: genai.Model, tokenizer: genai.Tokenizer, text: str, count: int
) -> dict[str, float]:
    start = time.perf_counter()
    tokens = tokenizer.encode(text)
    parameters = genai.GeneratorParams(model)
    total = len(tokens) + count
    parameters.set_search_options(do_sample=False, max_length=total, min_length=total)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(tokens)
    generator.generate_next_token()
    first = time.perf_counter()
    for _ in range(count - 1):
        generator.generate_next_token()
    return {
        "prompt_tokens": len(tokens),
        "first_token_ms": 1000 * (first - start),
        "prompt_tokens_per_second": len(tokens) / (first - start),
        "tokens_per_second": (count - 1) / (time.perf_counter() - first),
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version=genai.__version__)
    parser.add_argument("command", choices=["generate"])
    parser.add_argument("folder")
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    arguments, _ = parser.parse_known_args()
    start = time.perf_counter()
    config = genai.Config(arguments.folder)
    threads = {"session_options": {"intra_op_num_threads": arguments.threads}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)
    load = {"load_ms": 1000 * (time.perf_counter() - start)}
    for line in sys.stdin:
        print(json.dumps(load | answer(model, tokenizer, line.rstrip("\n"), arguments.max_tokens)))


if __name__ == "__main__":
    main()
