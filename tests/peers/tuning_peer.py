"""PyTorch's side of tuning.py. Each job prints its findings as JSON."""

import csv
import json
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

BATCH, EPOCHS, MOST_TOKENS = 16, 3, 256


def classify(source: str, train: str, test: str, rate: str, threads: str) -> object:
    """The usual recipe. Gives the accuracy, and the rows that train in a second."""
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    rows, held = ([*csv.reader(Path(it).read_text().splitlines())][1:] for it in (train, test))
    labels = sorted({label for _, label in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=len(labels)
    )

    def batch(own: list[list[str]]) -> dict[str, torch.Tensor]:
        given = tokenizer(
            [it[0] for it in own],
            padding=True,
            truncation=True,
            max_length=MOST_TOKENS,
            return_tensors="pt",
        )
        return {**given, "labels": torch.tensor([labels.index(it[1]) for it in own])}

    steps = EPOCHS * -(-len(rows) // BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), float(rate), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    start = time.perf_counter()
    for _ in range(EPOCHS):
        for order in torch.randperm(len(rows)).split(BATCH):
            model(**batch([rows[at] for at in order])).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    speed, hits = EPOCHS * len(rows) / (time.perf_counter() - start), 0
    model.eval()
    held.sort(key=lambda it: len(it[0]))
    with torch.no_grad():
        for own in (batch(held[at : at + BATCH]) for at in range(0, len(held), BATCH)):
            hits += int((model(**own).logits.argmax(1) == own["labels"]).sum())
    return hits / len(held), speed


def lora(
    source: str, table: str, adapter: str, tokens: str, steps: str, rate: str, threads: str
) -> object:
    """Goes on from Serigraph's first `adapter`. Gives each step's loss, and its seconds."""
    torch.set_num_threads(int(threads))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    chats = [json.loads(line)["messages"] for line in Path(table).read_text().splitlines()]
    ids = torch.tensor(
        [tokenizer.apply_chat_template(it)["input_ids"][: int(tokens)] for it in chats]
    )
    labels = ids.clone()
    labels[
        :,
        : len(tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True)["input_ids"]),
    ] = -100
    optimizer = torch.optim.AdamW(
        [it for it in model.parameters() if it.requires_grad], float(rate)
    )
    losses, times = [], []
    for _ in range(int(steps)):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return losses, times


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    if job == "--version":
        print(torch.__version__)
    else:
        print(json.dumps(classify(*arguments) if job == "classify" else lora(*arguments)))
