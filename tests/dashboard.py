"""Driving `phalanx ui`, over HTTP and in Debian's Chromium."""

import contextlib
import json
import re
import shutil
import signal

import psutil
import urllib3
from harness import Job
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)


class Dashboard:
    def __init__(self, user, line, pid):
        self.user, self.network = user, f"/proc/{pid}/ns/net"
        self.link, self.origin, self.token = re.search(r"((http://\S+)/\?token=(\S+))", line).groups()

    def request(self, method, path, headers=(), **options):
        headers = {"Authorization": f"Bearer {self.token}", **dict(headers)}
        return urllib3.request(method, self.origin + path, headers=headers, retries=False, timeout=120, **options)

    def call(self, method, path, body=None, status=200):
        """Asks again while a target has yet to answer, as the pages do."""
        while (response := self.request(method, f"/api{path}", json=body)).status == 504 != status:
            pass
        assert response.status == status, response.data
        return json.loads(response.data)

    def create(self, **values):
        return Job(self.user, self.call("POST", "/runs", values, status=201)["id"])


@contextlib.contextmanager
def serving(user, *options):
    with user.spawn("ui", "--port", 0, *options) as server:
        try:
            yield Dashboard(user, server.stdout.readline() or server.stderr.read(), server.pid)
        finally:
            process = psutil.Process(server.pid)
            (process.children()[0] if process.name() == "nsenter" else process).send_signal(signal.SIGINT)
            said = server.communicate()[1]
        assert (server.returncode, said) == (0, ""), f"exit code {server.returncode}\n{said}"


@contextlib.contextmanager
def browsing(dashboard, **options):
    """A page on which no script may fail, and nothing may break the content policy."""
    program = shutil.which("chromium")
    assert program, "these tests need Chromium: apt install chromium"
    if dashboard.user.enter:  # The browser joins the dashboard's network.
        script = dashboard.user.folder / "chromium"
        script.write_text(f'#!/bin/sh\nexec nsenter --net={dashboard.network} {program} "$@"\n')
        script.chmod(0o755)
        program = script
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=[only_loopback]) as browser:
        page, faults = browser.new_page(viewport={"width": 1360, "height": 860}, **options), []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith((dashboard.origin, "data:")) or faults.append(request)
        )
        page.goto(dashboard.link)
        try:
            yield page
        finally:
            assert not faults


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def visit(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def fill(page, **fields):
    for label, text in fields.items():
        page.get_by_label(label.replace("_", " "), exact=True).last.fill(text)


def add_secret(page, name, value):
    fill(page, Name=name, Value=value)
    click(page, "Save secret")
    expect(page.get_by_role("dialog")).to_have_count(0)


def type_in_terminal(page, line, answer):
    page.locator(".xterm textarea").focus()
    page.keyboard.type(f"{line}\n")
    expect(page.locator(".xterm-rows")).to_contain_text(answer)


def created_job(page, user):
    click(page, "Create")
    page.wait_for_url(re.compile("#/job/"))
    return Job(user, page.url.rpartition("/")[2])
