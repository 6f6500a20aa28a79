"""From a navigation in Chromium until a large list, log or chart is drawn, beside a small one."""

import json
import math
import os
import re
import shutil
import subprocess
import time
from functools import partial

from measure import PHALANX, compare, copy_run, grow_log, started
from playwright.sync_api import sync_playwright

ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
DRAWN = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def grow_metrics(attempt, count):
    with (attempt / "metrics-0.jsonl").open("w") as file:
        for step in range(count):
            loss = 50.0 if step == count // 3 else math.exp(-3 * step / count) + step * 7919 % 1000 / 9973
            file.write(json.dumps({"time": time.time(), "index": step, "step": step, "metrics": {"loss": loss}}) + "\n")


def seconds_to_show(browser, env, route, selector, is_open=True, check=lambda page: None):
    """A new server and a new page each time, so that nothing is cached in either."""
    with subprocess.Popen(["phalanx", "ui", "--port=0"], env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            link, page = re.search(r"http\S+", server.stdout.readline())[0], browser.new_page()
            page.goto(f"{link}#/secrets" if is_open else link.replace("/?", "/static/icon.svg?"))
            page.wait_for_selector(".empty" if is_open else "svg")
            began = time.perf_counter()
            page.goto(f"{link.partition('?')[0] if is_open else link}#{route}", wait_until="commit")
            page.wait_for_function(f"() => document.querySelector({selector!r})")
            page.evaluate(DRAWN)
            seconds = time.perf_counter() - began
            check(page)
            page.close()
            return seconds
        finally:
            server.terminate()


def has_its_spike(run, page):
    ask = f"async () => (await import('/static/api.js')).call('GET', '/runs/{run.name}/metrics')"
    assert max(page.evaluate(ask)["metrics"]["loss"]["y"]) == 50


with (
    started([*PHALANX, "--", "echo", "one line"]) as small,
    started([*PHALANX, "--", "echo", "one line"]) as large,
    sync_playwright() as driver,
    driver.chromium.launch(executable_path=shutil.which("chromium"), args=[ONLY_LOOPBACK]) as browser,
):
    runs = {}
    for contender, points in ((small, 1000), (large, 1_000_000)):
        contender.finish()
        runs[contender] = next(contender.folder.glob("home/runs/*"))
        copy_run(runs[contender], 9999 * (contender is large))
        grow_metrics(runs[contender] / "attempts/1", points)
    grow_log(runs[large] / "attempts/1/rank-0.log", 10**9)
    subprocess.run(["phalanx", "ls"], env=large.env, check=True, capture_output=True)
    os.sync()
    for title, route, selector in (
        ("The list: 10,000 runs, and 1", "/jobs", "tbody tr"),
        ("A log's tail: 1 GB, and 1 line", "/job/{}/logs", ".line"),
        ("A chart: 1,000,000 points, and 1,000", "/job/{}/metrics", "figure[aria-label=loss] canvas"),
    ):
        measures = {
            name: partial(seconds_to_show, browser, each.env, route.format(runs[each].name), selector)
            for name, each in (("large", large), ("small", small))
        }
        measures["large, in a new tab"] = partial(measures["large"], is_open=False)
        if "metrics" in route:
            measures["large"] = partial(measures["large"], check=partial(has_its_spike, runs[large]))
        compare(title, "s", measures, rounds=5, baseline="small")
