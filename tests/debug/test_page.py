"""The page of a report, in headless Chromium. `CHROMIUM` names the browser, if it is not `chromium` on the PATH."""

import os
import runpy
import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright

import firesteel

pytestmark = pytest.mark.cpu

HOSTILE = "</script><img src=x onerror=window.attacked=1><!--<script>$data"
MODEL = f"""
import torch

def model(x, w):
    hidden = torch.tanh(x @ w)  # {HOSTILE}
    torch._dynamo.graph_break({HOSTILE!r})
    scaled = hidden.exp() + 1
    total = scaled.sum(1)
    return torch.special.bessel_j0(hidden.detach()), total

model.__name__ = {HOSTILE!r}
"""
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    source = tmp_path_factory.mktemp("model") / "<b>model.py"
    source.write_text(MODEL)
    return firesteel.explain(
        runpy.run_path(str(source))["model"], torch.randn(8, 8), torch.randn(8, 8).requires_grad_()
    )


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page has an error or asks for anything else."""
    page, problems, visited = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url in visited or problems.append(request.url))

    def visit(path):
        visited.append(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert not problems


@pytest.fixture
def page(visit, report, tmp_path):
    return visit(report.save(tmp_path / "report.html"))


def test_a_line_shows_its_kernels_and_a_kernel_its_lines(page):
    page.locator("button.line", has_text="hidden.exp()").click()
    assert page.locator("#forward .step.picked .operator.picked").all_text_contents() == ["exp", "add"]
    assert page.locator("#backward .step.picked").count() == 1
    page.locator("#forward .step.library").click()
    assert "bessel_j0" in page.locator(".line.picked").text_content()
    assert "firesteel has no kernel for this operator" in page.locator("#details").text_content()
    page.locator("#forward .step.kernel", has_text="exp").click()
    assert page.locator(".line.picked .text").all_text_contents() == [
        "    scaled = hidden.exp() + 1",
        "    total = scaled.sum(1)",
    ]
    assert "reduce sum" in page.locator("#details pre").text_content()


def test_every_view_has_its_content_and_markup_stays_text(page):
    assert page.locator("h1").text_content() == HOSTILE
    assert HOSTILE in page.locator("#source").text_content()
    for view, text in [("Kernels", "bessel_j0"), ("Memory", "eager: "), ("Compile", "graph_break")]:
        page.get_by_role("tab", name=view).click()
        assert text in page.locator(f"#{view.lower()}").inner_text()
    assert page.locator("#memory polyline").count() == 2
    page.locator("#compile .link").first.click()
    assert page.locator(".line.picked .break").is_visible()
    assert page.locator("img, b").count() == 0 and page.evaluate("window.attacked") is None


def test_page_opens_on_the_verdict_the_largest_cost_and_the_advice(page, report):
    verdict, costs, advice = (card.inner_text() for card in page.locator("#overview .card").all())
    assert "as eager" in verdict and "the compile of" in verdict
    assert page.locator(".step.current .name").text_content() in costs.splitlines()[1]
    assert "Graph break at <b>model.py:6" in advice and "Library call special_bessel_j0 at <b>model.py:9" in advice
    page.locator("#overview li", has_text="bessel").locator(".link").click()
    assert "bessel_j0" in page.locator(".line.picked").text_content()
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_light_and_dark(page):
    def is_dark():
        return page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]) < 128")

    page.emulate_media(color_scheme="light")
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.locator("#theme").click()
    assert not is_dark()


def test_notebook_shows_the_page_in_a_frame(visit, report, tmp_path):
    cell = tmp_path / "notebook.html"
    cell.write_text(f'<meta charset="utf-8"><link rel="icon" href="data:,">{report._repr_html_()}', encoding="utf-8")
    assert visit(cell).frame_locator("iframe").locator("h1").text_content() == HOSTILE


def test_deep_graph_is_drawn_once_with_a_count_and_without_overlaps(visit, tmp_path):
    def deep(x, w):
        for _ in range(50):
            x = x + (x @ w).softmax(1)
        return x

    report = firesteel.explain(deep, torch.randn(4, 4), torch.randn(4, 4).requires_grad_())
    page = visit(report.save(tmp_path / "deep.html"))
    places = "nodes => nodes.map(node => node.querySelector('.frame').getBoundingClientRect().toJSON())"
    for side, program in zip(("forward", "backward"), report.data["graphs"][0]["programs"], strict=True):
        boxes, pane = page.eval_on_selector_all(f"#{side} .step", places), page.locator(f"#{side}").bounding_box()
        counts = [int(text[1:]) for text in page.locator(f"#{side} .count").all_text_contents()]
        assert len(boxes) < 15 and max(counts) >= 49
        assert sum(counts) + len(boxes) - len(counts) == len(program["steps"])
        assert all(pane["x"] <= box["left"] and box["right"] <= pane["x"] + pane["width"] for box in boxes)
        for at, a in enumerate(boxes):
            assert all(
                a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]
                for b in boxes[:at]
            )


def test_report_without_a_graph_opens_on_the_compile(visit, tmp_path):
    page = visit(firesteel.explain(lambda: None).save(tmp_path / "empty.html"))
    assert "Dynamo captured no graph" in page.locator("main").inner_text()
