"""The dashboard in Chromium, with the Slurm lab as its target."""

import pytest
from dashboard import browsing, click, created_job, fill, serving, type_in_terminal, visit
from playwright.sync_api import expect


@pytest.mark.long
def test_a_job_is_created_and_its_nodes_terminal_opens(client):
    client.phalanx("storage", "upload", client.copy("gated.py"), "/demo/", *client.on)
    with serving(client) as dashboard, browsing(dashboard) as page:
        visit(page, "Targets")
        partition = page.get_by_label("lab").get_by_role("row", name="urgent")
        expect(partition.get_by_role("cell", name="of 24 h100")).to_be_visible()
        page.get_by_label("lab").get_by_role("link", name="Create job").click()
        page.get_by_label("Code").select_option("storage")
        fill(page, Folder="/demo", Workers="2", Command="gated.py")
        job = created_job(page, client)
        visit(page, "Logs")
        expect(page.locator(".line", has_text="is up")).to_have_count(2)
        visit(page, "Terminal")
        page.get_by_label("Node", exact=True).select_option("1")
        host = job.await_event("joined")["agents"][1]["host"]
        type_in_terminal(page, "echo $(hostname) is $NODE_RANK; echo made >out; touch go", f"{host} is 1")
        expect(page.get_by_role("heading", level=1)).to_contain_text("succeeded")
        visit(page, "Files")
        with page.expect_download() as download:
            click(page, "Download out")
        assert download.value.path().read_text() == "made\n"
