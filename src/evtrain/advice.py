"""The lines that say, after a fit, where its time went and what would help."""

from collections.abc import Iterator, Mapping

from evtrain.bus.subscriber import SubscriberStats
from evtrain.events import Timing

_WORTH_ADVICE_S = 1.0  # in a shorter fit, setting up and the last save outweigh all else
_ADVICE = {
    "data": (0.3, "Give the DataLoader more num_workers, or prepare the samples beforehand."),
    "validation": (0.3, "Validate less often, or set limit_val_batches."),
    "checkpoints": (0.2, "Save less often, or leave frozen weights out with Checkpoint(include=)."),
}
_BUILT_IN_HOOKS = "EMA", "Profiler"  # whose work is what was asked for


def _advice(
    timing: Timing, subscribers: Mapping[str, SubscriberStats], total: float
) -> Iterator[str]:
    for phase, seconds in timing.seconds.items():
        limit, fix = _ADVICE.get(phase, (1.0, ""))
        if seconds > max(limit * total, _WORTH_ADVICE_S / 2):
            yield f"{phase.capitalize()} took {seconds / total:.0%} of the time. {fix}"
    for name, seconds in timing.hooks.items():
        if seconds > 0.2 * total and name not in _BUILT_IN_HOOKS:
            yield (
                f"The hook {name} took {seconds / total:.0%} of the time. Give it every_n_steps, "
                "or if it only observes, make it a subscriber with @trainer.on."
            )
    waited = timing.seconds.get("subscribers", 0.0)
    slowest = max(subscribers, key=lambda name: subscribers[name].seconds, default=None)
    # A failure that comes after `AfterRun` is missed by everyone.
    failures = sum(stats.error is not None for stats in subscribers.values())
    for name, stats in subscribers.items():
        if stats.cpu_seconds > 0.25 * total:
            yield (
                f"The subscriber {name} computed for {stats.cpu_seconds:.1f} s beside training, "
                "which shares the GIL with it. Give it process=True or every_n_steps."
            )
        elif stats.dropped > failures and not stats.abandoned and stats.peak_lag:
            yield f"The subscriber {name} missed {stats.dropped:,} events. Give it every_n_steps."
        elif name == slowest and stats.delivered > 1 and min(waited, stats.seconds) > 0.2 * total:
            yield (
                f"The subscriber {name} lagged by up to {stats.peak_lag:,} events, and the fit "
                f'waited {waited:.1f} s. Give it every_n_steps, or overflow="drop_oldest".'
            )


def summarise(timing: Timing, subscribers: Mapping[str, SubscriberStats]) -> str:
    total = sum(timing.seconds.values())
    rates = {
        "steps": timing.steps_per_second,
        "samples": timing.samples_per_second,
        "tokens": timing.tokens_per_second,
    }
    shown = (
        f"{x:,.{0 if x >= 100 else 2}f} {unit}/s" for unit, x in rates.items() if x is not None
    )
    shares = (
        f"{name} {x / total:.0%}"
        for name, x in timing.seconds.items()
        if name not in ("subscribers", "paused") or x >= total / 200
    )
    lines = [f"{total:,.1f} s: {', '.join(shown)}", f"Time: {', '.join(shares)}"]
    if total >= _WORTH_ADVICE_S:
        lines += _advice(timing, subscribers, total)
    return "\n".join(lines)
