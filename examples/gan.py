"""A GAN that learns a ring of eight Gaussians, with five critic updates to the generator's one.

It is the Wasserstein GAN with a gradient penalty, of Gulrajani et al. (2017).
"""

import argparse
import math

import torch
from torch import nn
from torch.utils.data import DataLoader

import evtrain as ev

ANGLES = torch.arange(8) * math.pi / 4
CENTRES = torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1) * 2
SPREAD = 0.1
NOISE_SIZE = 8
PENALTY = 0.1


def network(inputs, outputs, width=64):
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, outputs),
    )


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = network(NOISE_SIZE, 2)
        self.critic = network(2, 1)

    def fakes_like(self, real):
        return self.generator(torch.randn(len(real), NOISE_SIZE, device=real.device))


def critic_step(gan, real):
    with torch.no_grad():
        fake = gan.fakes_like(real)
    distance = gan.critic(real).mean() - gan.critic(fake).mean()
    between = real.lerp(fake, torch.rand_like(real[:, :1])).requires_grad_()
    (slopes,) = torch.autograd.grad(gan.critic(between).sum(), between, create_graph=True)
    penalty = (slopes.norm(dim=1) - 1).relu().square().mean()
    return {"loss": PENALTY * penalty - distance, "distance": distance}


def generator_step(gan, real):
    return -gan.critic(gan.fakes_like(real)).mean()


def five_to_one(run, closure):
    """One step. Each closure gets the step's real batch, and draws new fakes."""
    for name in ["critic"] * 5 + ["generator"]:
        closure(name)
        run.apply(name)


def judge(gan, noise):
    """The losses of a GAN say little, so this looks at where the points land."""
    distances, nearest = torch.cdist(gan.generator(noise), CENTRES.to(noise.device)).min(dim=1)
    on_target = distances < 3 * SPREAD
    shares = nearest[on_target].bincount(minlength=len(CENTRES)) / len(noise)
    return {"on_target": on_target.float().mean(), "modes": (shares > 0.02).sum()}


def decay(optimizer, run):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=run.total_steps)


def make_trainer(**settings):
    gan = GAN()
    optimizers = {
        name: torch.optim.Adam(part.parameters(), lr=3e-3, betas=(0.5, 0.9))
        for name, part in gan.named_children()
    }
    return ev.Trainer(
        gan,
        optimizers,
        {"critic": critic_step, "generator": generator_step},
        val_step=judge,
        update=five_to_one,
        scheduler=dict.fromkeys(optimizers, decay),
        **settings,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4000)
    args = parser.parse_args()

    torch.manual_seed(0)
    points = CENTRES.repeat(6400, 1) + SPREAD * torch.randn(8 * 6400, 2)
    train = DataLoader(points, batch_size=256, shuffle=True)
    val = [torch.randn(4096, NOISE_SIZE)]  # one batch, because modes are counted within a batch
    trainer = make_trainer(max_steps=args.steps)

    before = trainer.validate(val)
    after = trainer.fit(train, val).metrics
    for when, metrics in ("Before", before), ("After", after):
        modes, share = metrics["val/modes"], metrics["val/on_target"]
        print(f"{when}: {modes:.0f} of 8 modes, {share:.0%} of the points on one")


if __name__ == "__main__":
    main()
