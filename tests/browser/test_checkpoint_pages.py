"""The Checkpoints page, over runs that are written, not trained, and through a reverse proxy."""

import re
import shutil
import threading
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

from support.commands import until
from support.console import HOSTILE, Console
from support.machines import held_by_another_program
from support.proxy import PREFIX, reverse_proxy
from support.written import write_run
from trainwright.backend import Workspace
from trainwright.backend.manager.scheduling.leases import Need, lease_device
from trainwright.backend.units import size


def scores(step):
    return {"scores": {"loss": 3 - step / 100, "accuracy": step / 100}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    site = SimpleNamespace(
        workspace=Workspace(root),
        chat=write_run(root, HOSTILE, 50, saves=(10, 20, 50)),
        labels=write_run(
            root, "intents", 80, saves=(16, 80), labels=("a", "<b>"), evaluation=scores, config={"task": "classify"}
        ),
    )
    with Console(root, arguments=["--root-path", PREFIX]) as site.console, reverse_proxy(site.console) as proxy:
        site.root = proxy.root
        yield site
    assert set(proxy.strays) <= {"/manifest.json", "/favicon.ico"}


@pytest.fixture
def visit(page, site):
    def go(path):
        page.goto(f"{site.root}/{path}{'&' if '?' in path else '?'}token={site.console.token}")
        expect(page.locator(".live .card:visible").first).to_be_visible()

    return go


def test_checkpoints_are_sorted_filtered_pinned_deleted_and_seen_to_change(page, visit, site):
    visit("checkpoints")
    steps = page.locator("#checkpoints [data-label=Step]")
    expect(page.locator("#disk-use")).to_contain_text("5 checkpoints, taking 146 KiB")
    page.get_by_role("button", name="Step").click()
    expect(steps).to_contain_text(["80", "50", "20", "16", "10"])
    page.get_by_role("button", name="Step").click()
    expect(steps).to_contain_text(["10", "16", "20", "50", "80"])
    page.get_by_label("Step at least").fill("16")
    page.locator("[data-param=metric]").select_option("accuracy")
    page.get_by_label("Score at least (%)").fill("50")
    expect(steps).to_have_text(["80 best"])

    visit("checkpoints?sort=-step")
    row = page.locator("#checkpoints tbody tr").first
    row.get_by_role("button", name="Pin").click()
    expect(row.get_by_role("button", name="Delete")).to_be_disabled()
    assert [info.pinned for info in site.workspace.checkpoints(site.chat.id)] == [True, False, False]
    row.get_by_role("button", name="Unpin").click()
    row.get_by_role("button", name="Delete").click()
    freed = size(site.workspace.checkpoint(site.chat.id, 10).freed_bytes)
    assert page.questions == [f"Delete step 10 of {HOSTILE}? This frees {freed}, and cannot be undone."]
    page.confirms = True
    row.get_by_role("button", name="Delete").click()
    expect(steps).to_have_count(4)
    assert site.chat.checkpoint_steps() == [20, 50]

    (site.labels.checkpoint(16) / "model/model.safetensors").write_bytes(b"\1" * 16384)
    expect(row).to_contain_text("✕ damaged")
    expect(row.get_by_role("link", name="Download")).to_have_count(0)
    page.locator("[data-param=kind]").select_option("damaged")
    expect(steps).to_have_text(["16"])


def test_anyones_folder_is_verified_and_repair_says_what_it_changed(page, visit, site, model, tmp_path):
    file = shutil.copytree(model(), tmp_path / "<b>compiled") / "model.safetensors"
    names = sorted(load_file(file))
    save_file({f"_orig_mod.{name}": each.clone() for name, each in load_file(file).items()}, file, {"format": "pt"})
    visit("checkpoints")
    form, folder = page.locator("#any-folder"), page.get_by_label("Model folder on")
    expect(form).to_be_hidden()
    page.get_by_role("button", name="Verify any folder").press("Enter")
    page.get_by_role("button", name="Verify", exact=True).click()
    expect(form).to_contain_text("Model folder on this machine: needs a path.")
    folder.fill(str(file.parent))
    folder.press("Enter")
    expect(form).to_contain_text(re.compile(r"Verification failed.*_orig_mod\..*Repair can mend this\.", re.S))
    expect(form).not_to_contain_text("verify --")

    folder.fill("/another")
    page.get_by_label("Base model folder").fill("/its-base")
    page.get_by_label("New folder").fill("/its-copy")
    visit("jobs")
    page.get_by_role("link", name="Repair…").click()
    expect(folder).to_have_value(str(file.parent))
    for label in ("Base model folder", "New folder"):
        expect(page.get_by_label(label)).to_have_value("")
    page.get_by_label("New folder").fill(str(tmp_path / "mended"))
    page.get_by_role("button", name="Repair", exact=True).click()
    expect(form).to_contain_text(f"The repaired copy is in {tmp_path / 'mended'}. Verified")
    assert sorted(load_file(tmp_path / "mended/model.safetensors")) == names
    page.reload()
    page.get_by_text(f"model.safetensors {len(names)} tensors renamed").click()
    renamed = "\n".join(f"_orig_mod.{name} is now {name}" for name in names)
    expect(form.locator(".changes pre")).to_have_text(["eos_token_id was 1, and is now [3, 1]", renamed])


def test_the_playground_outlives_a_failed_request_and_a_form_is_kept_for_its_own_checkpoint(page, visit, site):
    visit(f"checkpoint?run={site.chat.id}&step=50")
    box, status = page.get_by_label("Prompt", exact=True), page.locator("#playground-status")
    page.route("**/queue/join?*", lambda asked: asked.fulfill(status=502, json={"detail": "Bad gateway"}), times=1)
    box.fill("hello")
    box.press("Enter")
    expect(status).to_contain_text("The request failed")
    expect(page.locator("#playground").get_by_role("button")).to_have_text(["Send"])
    expect(box).to_have_value("hello")

    push, public = page.get_by_label("Push to the Hub as"), page.get_by_label("Public")
    public.check()
    push.fill("someone/model")
    page.locator("#playground").get_by_label("Max new tokens").fill("0")
    page.get_by_role("button", name="Send").click()
    expect(status).to_contain_text("Max new tokens: must be between 1 and")

    visit(f"checkpoint?run={site.chat.id}&step=20")
    page.get_by_role("button", name="Send").click()
    expect(status).to_contain_text("Prompt: must have")  # By now the page has restored what it had.
    assert (push.input_value(), public.is_checked()) == ("", False)
    page.go_back()
    expect(push).to_have_value("someone/model")
    expect(public).to_be_checked()


def test_work_that_waits_says_for_what_and_a_button_sends_it_to_the_cpu(page, tmp_path, monkeypatch):
    held_by_another_program(monkeypatch)
    run = write_run(tmp_path, "chat", 50, saves=(50,))
    need, got, done = Need("the export", "gpu", run.checkpoint(50) / "model"), [], threading.Event()

    def work():
        with lease_device(tmp_path, need, done.is_set) as turn:
            got.append(turn and turn.device)

    threading.Thread(target=work, daemon=True).start()
    try:
        with Console(tmp_path) as console:
            named = "The export of step 50 of chat"
            pages = {"machine?": named, "checkpoints?": named, f"checkpoint?run={run.id}&step=50&": "The export"}
            for path, work in pages.items():
                page.goto(f"{console.origin}/{path}token={console.token}")
                words = f"{work} is waiting for another program (pid 4242), on GPU 0."
                expect(page.locator("#waiting")).to_contain_text(words)
            page.get_by_role("button", name="Use the CPU").click()
            expect(page.locator("#waiting")).to_be_hidden()
            assert until(lambda: got) == ["cpu"]
            page.goto("about:blank")
    finally:
        done.set()
