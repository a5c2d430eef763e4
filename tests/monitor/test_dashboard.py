"""The dashboard in headless Chromium."""

import math
import os
import re
import shutil

import pytest
import torch
from kit import WAIT_S
from playwright.async_api import async_playwright, expect

import evtrain as ev

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=WAIT_S * 1000)

# How many of a chart's pixels have its first line's colour.
INK = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((blue, index) => index % 4 == 2 && blue > data[index - 2] + 100).length;
}"""


@pytest.fixture
async def page(server):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if chromium is None and "EVTRAIN_NEEDS_CHROMIUM" not in os.environ:
        pytest.skip("the dashboard's tests need `chromium` on the PATH")
    assert chromium is not None
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        page, faults, requests = (
            await browser.new_page(viewport={"width": 1400, "height": 900}),
            [],
            [],
        )
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "console",
            lambda line: (
                re.search("Security|RangeError|Cannot", line.text) and faults.append(line.text)
            ),
        )
        page.on("request", lambda request: requests.append(request.url))
        yield page
        await browser.close()
    assert faults == []
    assert [url for url in requests if not url.startswith((server.url, "data:"))] == []


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


async def test_its_buttons_steer_the_run_and_it_shows_the_end(server, page, paused_run, recorder):
    async with paused_run() as trainer:
        await page.goto(server.link)
        await expect(page.locator("#status")).to_have_text("paused")
        await expect(page.locator("#step")).to_have_text("3 of 10")
        await expect(card(page, "loss")).to_contain_text("train/loss -2")
        assert await card(page, "loss").locator("canvas").evaluate(INK) > 100
        await expect(card(page, "Subscribers")).to_contain_text("Journal")

        await page.get_by_role("button", name="Save").click()
        await expect(card(page, "Checkpoints")).to_contain_text("step-00000003")
        await page.get_by_role("button", name="Validate").click()
        await expect(card(page, "loss")).to_contain_text("val/loss -3")
        page.once("dialog", lambda dialog: dialog.accept("0,25"))
        await page.get_by_role("button", name="Learning rate").click()
        await expect(page.locator("#outcome")).to_have_text(
            "scale learning rate: applied at step 3"
        )

        trainer.hook(ev.AfterTrainIter)(lambda e, run: e.step == 6 and ev.send(ev.Pause()))
        await page.get_by_role("button", name="Resume").click()
        await expect(page.locator("#step")).to_have_text("6 of 10")
        await expect(card(page, "lr")).to_contain_text("train/lr 0.25")
        page.once("dialog", lambda dialog: dialog.accept())
        await page.get_by_role("button", name="Stop").click()
        assert (await trainer.fitting).status == "stopped"
    await expect(page.locator("#status")).to_have_text("stopped")
    await expect(page.get_by_role("button", name="Save")).to_be_disabled()


async def test_media_and_names_are_shown_as_text_in_light_and_dark(server, page, paused_run):
    def step(model, batch):
        ev.log("note", ev.Text(f"{MARKUP} {ev.current_run().step}"))
        ev.log("picture", ev.Image(torch.rand(3, 20, 30)))
        ev.log("spread", ev.Histogram(torch.randn(1000)))
        return {"loss": model(batch).mean(), MARKUP: 1, "__proto__": 2, "undefined": math.nan}

    async with paused_run(step=step, hparams={MARKUP: MARKUP}) as trainer:
        trainer.on(ev.CommandApplied)(lambda event: {}[MARKUP])
        await trainer.send(ev.Pause())
        await page.goto(server.link)
        await expect(card(page, MARKUP)).to_contain_text(f"train/{MARKUP} 1")
        await expect(card(page, "__proto__")).to_contain_text("train/__proto__ 2")
        await expect(card(page, "undefined")).to_contain_text("NaN")
        await expect(card(page, "Hyperparameters")).to_contain_text(MARKUP * 2)
        await expect(card(page, "Activity")).to_contain_text(f"failed: KeyError: '{MARKUP}'")

        await card(page, "train/note").scroll_into_view_if_needed()
        await expect(card(page, "train/note").locator("pre")).to_have_text(f"{MARKUP} 2")
        await card(page, "train/note").get_by_role("slider").fill("0")
        await expect(card(page, "train/note").locator("pre")).to_have_text(f"{MARKUP} 0")
        await expect(page.locator("img")).to_have_js_property("naturalWidth", 30)
        assert await card(page, "train/spread").locator("canvas").evaluate(INK) > 1000

        backgrounds = set()
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


async def test_a_long_wide_run_costs_a_screenful_and_zooms(server, page):
    async with ev.testing.Harness(server) as harness:
        harness.publish(ev.BeforeRun(), ev.BeforeTrain(total_steps=2_000_000))
        harness.publish(ev.MetricsLogged(metrics={f"train/m{n:03}": n for n in range(300)}))
        for step in range(50, 1_000_001, 50):
            metrics = {"train/loss": 1e4 / step}
            harness.publish(ev.AfterTrainIter(step=step, time=step / 100, metrics=metrics))
        await harness.drain()
        await page.goto(server.link)
        await expect(page.locator("#step")).to_have_text("1,000,000 of 2,000,000")
        await expect(page.locator("#left")).to_have_text("2 h 46 min")
        await expect(card(page, "loss")).to_contain_text("train/loss 0.01")
        assert await page.locator("canvas").count() < 30

        box = await card(page, "loss").locator(".u-over").bounding_box()
        async with page.expect_response(lambda response: "start=" in response.url) as zoomed:
            await page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 20)
            await page.mouse.down()
            await page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 20, steps=3)
            await page.mouse.up()
        steps = (await (await zoomed.value).json())["train/loss"][0]
        assert (steps[0], steps[-1]) == pytest.approx((500_000, 750_000), rel=0.03)
        assert 50 < len(steps) < 300

        await page.get_by_label("Log scale").check()
        await page.get_by_label("Filter by name").fill("m299")
        await expect(page.locator("#charts .card:visible")).to_have_count(1)
        await expect(card(page, "m299")).to_contain_text("train/m299 299")
    await expect(page.locator("#status")).to_have_text("disconnected")


async def test_awkward_ranges_are_drawn(server, page):
    curves = {
        "wobble": [1.0, 1.0000001, 0.99999994],
        "vanishing": [1, 1e-15, 1e-30],
        "tiny": [1e-22, 3e-22, 2e-22],
        "huge": [1.7e308, -1.7e308, 1],
        "zero": [0, 0, 0],
        "constant": [5, 5, 5],
    }
    async with ev.testing.Harness(server) as harness:
        for step in range(600):
            metrics = {name: values[step % 3] for name, values in curves.items()}
            harness.publish(ev.AfterTrainIter(step=step, metrics=metrics))
        await harness.drain()
        await page.goto(server.link)
        for name in curves:
            await expect(card(page, name).locator(".legend b")).to_be_visible()
        assert await card(page, "wobble").locator("canvas").evaluate(INK) > 100
        async with page.expect_response(lambda response: "curves" in response.url):
            await page.get_by_label("Log scale").check()
        async with page.expect_response(lambda response: "status" in response.url):
            pass
        assert await card(page, "vanishing").locator("canvas").evaluate(INK) > 100
