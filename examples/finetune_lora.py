"""Fine-tune distilgpt2 with LoRA, on Python's own help text or on a text file of yours.

    python examples/finetune_lora.py --log-dir runs/lora

Stop it at any time, and the same command goes on from there. It needs transformers and peft,
and downloads the model (350 MB) once. The help text is the Python Software Foundation's.
"""

import argparse
import math
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import evtrain as ev

MODEL = "distilbert/distilgpt2"
IGNORED = -100  # the label that transformers leaves out of the loss


def read_paragraphs(path=None):
    text = path.read_text("utf-8-sig") if path else "\n\n".join(topics.values())
    # A set, because a repeated paragraph could land on both sides of the split.
    distinct = {" ".join(block.split()) for block in re.split(r"\n\s*\n", text)}
    paragraphs = sorted(each for each in distinct if len(each.split()) >= 8)
    random.Random(0).shuffle(paragraphs)
    return paragraphs


def load_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token  # GPT-2 has none of its own
    return tokenizer


def load_model():
    base = AutoModelForCausalLM.from_pretrained(MODEL)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=["c_attn", "c_proj", "c_fc"],
        r=8,
        lora_alpha=16,
        fan_in_fan_out=True,  # GPT-2 keeps its weights transposed
    )
    # The base was loaded in eval mode and stays so. For its dropout, call `.train()` on this.
    return get_peft_model(base, lora)


def make_loader(paragraphs, tokenizer, batch_size, max_tokens, shuffle=False):
    def collate(texts):
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=max_tokens, return_tensors="pt"
        )
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, IGNORED)
        return batch

    return DataLoader(paragraphs, batch_size, shuffle=shuffle, collate_fn=collate)


def step(model, batch):
    # The loss is a mean over the predicted tokens, and nothing predicts a row's first one.
    # Weighted by their count, a window of short and long batches acts as one large batch.
    predicted = (batch["labels"][:, 1:] != IGNORED).sum()
    return {"loss": model(**batch, use_cache=False).loss, "weight": predicted}


def warm_up_and_decay(optimizer, run):
    return get_cosine_schedule_with_warmup(optimizer, run.total_steps // 10, run.total_steps)


def make_trainer(model, lr, **settings):
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trainer = ev.Trainer(
        model,
        torch.optim.AdamW(adapter, lr=lr),
        step,
        scheduler=warm_up_and_decay,
        checkpoint=ev.Checkpoint(monitor="val/perplexity", include="trainable"),
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,  # `main` validates in full before it trains
        seed=0,
        **settings,
    )

    @trainer.hook(ev.AfterValEpoch)
    def log_perplexity(event, run):
        # From the mean loss: a mean of each batch's perplexity would come out too high.
        ev.log("perplexity", math.exp(event.metrics["val/loss"]), prog_bar=True)

    return trainer


def perplexity(model, data, checkpoint=None):
    """Of any model, apart from a run."""
    evaluator = ev.Trainer(model, step=step, logger=False, journal=False)
    if checkpoint:
        evaluator.load(checkpoint)
    return math.exp(evaluator.validate(data)["val/loss"])


def continue_text(model, tokenizer, prompt, tokens):
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    output = model.generate(
        **inputs, max_new_tokens=tokens, no_repeat_ngram_size=3, pad_token_id=tokenizer.pad_token_id
    )
    return tokenizer.decode(output[0], skip_special_tokens=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="UTF-8, with blank lines between paragraphs")
    parser.add_argument("--log-dir", help="a folder to write to, and to resume from")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=64, help="of a paragraph or a sample")
    parser.add_argument("--held-out", type=int, default=32, help="paragraphs to validate on")
    parser.add_argument("--prompt", default="When a function is called,")
    args = parser.parse_args(argv)
    try:
        paragraphs = read_paragraphs(args.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    if not 0 < args.held_out < len(paragraphs):
        parser.error(f"cannot hold out {args.held_out} of {len(paragraphs)} paragraphs")

    torch.manual_seed(0)
    tokenizer, model = load_tokenizer(), load_model()
    sizes = args.batch_size, args.max_tokens
    train = make_loader(paragraphs[args.held_out :], tokenizer, *sizes, shuffle=True)
    val = make_loader(paragraphs[: args.held_out], tokenizer, *sizes)
    trainer = make_trainer(
        model,
        args.lr,
        max_steps=args.steps,
        val_every_n_steps=math.ceil(args.steps / 2),
        accumulate_grad_batches=args.accumulate,
        log_dir=args.log_dir,
    )

    @trainer.hook(ev.AfterValEpoch)
    def log_sample(event, run):
        ev.log("sample", ev.Text(continue_text(model, tokenizer, args.prompt, args.max_tokens)))

    print(f"Perplexity before: {perplexity(model, val):.2f}")
    trainer.fit(train, val, resume="auto" if args.log_dir else None)

    # The checkpoint holds the adapter alone, so it goes on top of a freshly loaded base.
    best, tuned = trainer.checkpoint.best_path, load_model()
    print(f"Perplexity after: {perplexity(tuned, val, best):.2f}")
    print(f"Sample: {continue_text(tuned.eval(), tokenizer, args.prompt, args.max_tokens)}")
    print(f"Adapter: {best} ({(best / 'model.pt').stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
