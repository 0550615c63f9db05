"""Browser automation with Playwright and the Chromium on PATH, for the tests and the studio's benchmark."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 60_000
_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
_LAUNCH_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_FIT_MARGIN_PX = 16
"""Equal to FIT_MARGIN_PX in the studio's viewport.js."""


@contextmanager
def launch_chromium():
    """Yield a headless Playwright `Browser`."""
    executable_path = _find_chromium()
    expect.set_options(timeout=TIMEOUT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=_LAUNCH_ARGUMENTS) as browser,
    ):
        yield browser


def _find_chromium():
    for name in _EXECUTABLE_NAMES:
        path = shutil.which(name)
        if path is not None:
            return path
    raise FileNotFoundError("The studio's tests need Chromium on PATH. On Debian: apt install chromium")


class StudioTab:
    """A page object for the studio, in a new tab of the browser context `context`.

    Points are (x, y) fractions of the image's width and height. They assume that the image is fitted to the canvas.
    """

    def __init__(self, context, url):
        self.page = context.new_page()
        self.page.goto(url)
        self.wait_until_idle()

    def locate(self, selector):
        return self.page.locator(selector)

    def locate_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def wait_until_idle(self):
        """Wait until all edits of the open image are saved, and its prediction reflects them."""
        expect(self.locate("#viewport")).to_have_attribute("aria-busy", "false")

    def wait_for_status_polls(self, count):
        for _ in range(count):
            self.page.wait_for_event("response", lambda response: response.url.endswith("/status"))

    def add_classes(self, *names):
        for name in names:
            self.locate("#class-name").fill(name)
            self.press_keys("Enter")
            expect(self.locate("#classes .selected .truncated")).to_have_text(name)
        self.press_keys("Escape")

    def show_list(self, list_name):
        button = self.locate(f"[data-list={list_name}]")
        button.click()
        expect(button).to_have_attribute("aria-pressed", "true")

    def open_image(self, name):
        self.show_list("all")
        self.locate_button(name).click()
        expect(self.locate("#image-name")).to_have_text(name)
        self.wait_until_idle()

    def convert_to_page_points(self, *points):
        """Return the position of each point in the page, in CSS pixels."""
        bounds = self.locate("#viewport").bounding_box()
        # The size is absent while an image loads.
        details = self.page.locator("#image-details", has_text="×").text_content().split(" · ")
        size_text = next(detail for detail in details if "×" in detail)
        width, height = map(int, size_text.split("×"))
        scale = min((bounds["width"] - 2 * _FIT_MARGIN_PX) / width, (bounds["height"] - 2 * _FIT_MARGIN_PX) / height)
        center_x = bounds["x"] + bounds["width"] / 2
        center_y = bounds["y"] + bounds["height"] / 2
        return [(center_x + (x - 0.5) * width * scale, center_y + (y - 0.5) * height * scale) for x, y in points]

    def drag_pointer(self, *points):
        first_point, *other_points = self.convert_to_page_points(*points)
        self.page.mouse.move(*first_point)
        self.page.mouse.down()
        for point in other_points:
            self.page.mouse.move(*point)
        self.page.mouse.up()

    def paint_stroke(self, key, *points):
        """Press `key` to select a class or the eraser, drag through `points`, and wait for the new prediction."""
        self.press_keys(key)
        self.drag_pointer(*points)
        self.wait_until_idle()

    def read_pixel(self, canvas_selector, point):
        """Return the [red, green, blue, alpha] of a canvas at `point`, after the next animation frame."""
        return self.locate(canvas_selector).evaluate(
            """async (canvas, [x, y]) => {
                await new Promise(requestAnimationFrame);
                const bounds = canvas.getBoundingClientRect();
                return [...canvas.getContext("2d").getImageData(x - bounds.left, y - bounds.top, 1, 1).data];
            }""",
            self.convert_to_page_points(point)[0],
        )
