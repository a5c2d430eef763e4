"""`evtrain demo`: a character-level transformer, trained on the help text that Python ships."""

import shlex
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from evtrain.events import AfterValEpoch
from evtrain.loop.current import log
from evtrain.loop.run import Run
from evtrain.metrics.media import Histogram, Image, Text
from evtrain.trainer import Trainer

CONTEXT, WIDTH, LAYERS, HEADS = 48, 96, 2, 4
BATCH_SIZE, PEAK_RATE = 16, 6e-3
PROMPT = "The statement "


class CharTransformer(nn.Module):
    def __init__(self, alphabet: str) -> None:
        super().__init__()
        self.alphabet = alphabet
        self.characters = nn.Embedding(len(alphabet), WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 3 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(alphabet)))

    def forward(self, codes: Tensor) -> Tensor:
        length = codes.shape[1]
        hidden = self.characters(codes) + self.positions[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=codes.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits

    def encode(self, text: str) -> Tensor:
        codes = {character: code for code, character in enumerate(self.alphabet)}
        return torch.tensor([codes[character] for character in text])

    @torch.no_grad()
    def sample(self, length: int, temperature: float = 0.6) -> str:
        codes = self.encode(PROMPT).to(self.positions.device)
        for _ in range(length):
            logits = self(codes[None, -CONTEXT:])[0, -1]
            codes = torch.cat([codes, (logits / temperature).softmax(0).multinomial(1)])
        return "".join(self.alphabet[code] for code in codes.tolist())


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    (codes,) = batch
    logits, targets = model(codes[:, :-1]).flatten(0, 1), codes[:, 1:].flatten()
    accuracy = (logits.argmax(1) == targets).float().mean()
    return {"loss": F.cross_entropy(logits, targets), "acc": accuracy}


def _texts() -> tuple[str, str]:
    """Training and validation text. Topics quote each other, so each paragraph is kept once."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    prose = [
        part for part in dict.fromkeys(paragraphs) if part.count(" ") >= 8 and "--" not in part
    ]
    return "\n".join(p for i, p in enumerate(prose) if i % 20), "\n".join(prose[::20])


class Demo:
    def __init__(self, epochs: int, steps: int | None, root: Path) -> None:
        torch.manual_seed(0)
        self._train_text, self._val_text = _texts()
        self._model = CharTransformer(
            "".join(sorted({*self._train_text, *self._val_text, *PROMPT}))
        )
        self.trainer = Trainer(
            self._model,
            lambda model: torch.optim.AdamW(model.parameters(), PEAK_RATE, fused=True),
            step,
            scheduler=lambda optimizer, run: torch.optim.lr_scheduler.LambdaLR(
                optimizer, lambda done: min((done + 1) / 30, 1 - done / run.total_steps)
            ),
            hparams={"context": CONTEXT, "width": WIDTH, "layers": LAYERS, "peak_rate": PEAK_RATE},
            max_epochs=epochs,
            max_steps=steps,
            gradient_clip_val=1.0,
            default_root_dir=root,
        )
        self.trainer.hook(AfterValEpoch)(self._show_progress)

    def _show_progress(self, event: AfterValEpoch, run: Run) -> None:
        if not event.sanity:
            log("sample", Text(self._model.sample(120)))
            log("characters", Histogram(self._model.characters.weight))
            rows = F.normalize(self._model.get_parameter("head.1.weight"))
            log("similar_characters", Image((rows @ rows.T + 1) / 2))

    def _loader(self, text: str, shuffle: bool) -> DataLoader[tuple[Tensor, ...]]:
        windows = self._model.encode(text).unfold(0, CONTEXT + 1, CONTEXT)
        return DataLoader(TensorDataset(windows), BATCH_SIZE, shuffle=shuffle, drop_last=shuffle)

    def run(self) -> None:
        model, text = self._model, self._train_text
        size = sum(parameter.numel() for parameter in model.parameters())
        print(f"Training {size:,} parameters on {len(text):,} characters of Python's help text.")
        result = self.trainer.fit(self._loader(text, True), self._loader(self._val_text, False))
        assert result.log_dir is not None
        if (accuracy := result.metrics.get("val/acc")) is not None:  # a stop may come before it
            print(f"\nNext-character accuracy on held-out text: {accuracy:.0%}.", end=" ")
        print(f"A sample:\n\n{model.eval().sample(300)}")
        python, runs = (shlex.quote(str(path)) for path in (sys.executable, result.log_dir.parent))
        print(f"\nCurves:   {python} -m tensorboard.main --logdir {runs}")
        if result.checkpoint is not None:
            print(f"Weights:  torch.load({str(result.checkpoint / 'model.pt')!r})")
