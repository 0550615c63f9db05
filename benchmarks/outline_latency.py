"""Latency of the studio's outline tool, end to end in Chromium: `python -m benchmarks.outline_latency DATA/glas`.

A click's latency runs from the release of the pointer to the frame after its outline is drawn. For the first click on
an image, it runs from the key that opens the image instead. The feature cache starts empty.
"""

import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from benchmarks.measurement import SEGSPROUT_EXECUTABLE, activate_cold_cache
from benchmarks.reporting import create_parser, print_table_header, print_table_row
from tests.chromium import StudioTab, launch_chromium

REFINEMENT_CLICK_COUNT = 4
WORK_PAUSE_MS = 4000
"""The time that a user spends on an image after outlining an object, during which the next image is encoded."""

INSTALL_OBSERVER_SCRIPT = """() => {
    for (const type of ["pointerup", "keydown"]) addEventListener(type, (event) => (window[type] = event.timeStamp));
    new PerformanceObserver((entries) => {
        if (entries.getEntriesByName("outline").length === 0) return;
        requestAnimationFrame(() => setTimeout(() => (window.outlineTime = performance.now())));
    }).observe({ type: "mark" });
}"""


def measure_click(tab: StudioTab, generator: np.random.Generator, start_event: str) -> float:
    """Click a random point, and return the milliseconds from the last event of type `start_event` to the outline."""
    tab.page.evaluate("window.outlineTime = null")
    tab.drag_pointer(generator.uniform(0.25, 0.75, 2).tolist())
    tab.page.wait_for_function("() => window.outlineTime", polling=50, timeout=120_000)
    return tab.page.evaluate("(type) => window.outlineTime - window[type]", start_event)


def measure_session(tab: StudioTab, round_count: int) -> dict[str, list[float]]:
    """Alternate between the prefetched next image and one farther on. Returns the latencies by kind of click."""
    generator = np.random.default_rng(0)
    latencies = defaultdict(list)
    tab.page.evaluate(INSTALL_OBSERVER_SCRIPT)
    expect(tab.locate("#list-description")).to_contain_text("Labels help most", timeout=600_000)
    tab.show_list("all")
    tab.locate(".tile").first.click()
    tab.wait_until_idle()
    tab.press_keys("s")
    latencies["first, from selecting the tool"].append(measure_click(tab, generator, "keydown"))
    for title, step_count in (("first, on the next image", 1), ("first, on another image", 3)) * round_count:
        tab.page.wait_for_timeout(WORK_PAUSE_MS)
        tab.press_keys(*["ArrowRight"] * step_count)
        tab.wait_until_idle()
        latencies[title].append(measure_click(tab, generator, "keydown"))
        for _ in range(REFINEMENT_CLICK_COUNT):
            latencies["further"].append(measure_click(tab, generator, "pointerup"))
    return latencies


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset_directory", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as work_directory, launch_chromium() as browser:
        activate_cold_cache(Path(work_directory))
        image_directory = Path(work_directory, "images")
        image_directory.mkdir()
        for path in sorted((arguments.dataset_directory / "images").iterdir())[: 4 * arguments.rounds + 2]:
            (image_directory / path.name).symlink_to(path.resolve())
        command = [SEGSPROUT_EXECUTABLE, "studio", image_directory, "--out", Path(work_directory, "out")]
        command += ["--classes", arguments.dataset_directory / "classes.txt", "--no-browser", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1]
                tab = StudioTab(browser.new_context(viewport={"width": 1280, "height": 720}), url)
                latencies = measure_session(tab, arguments.rounds)
            finally:
                server.kill()
    print_table_header("Click", "Count", "Median, ms", "Worst, ms")
    for title, values in latencies.items():
        print_table_row(title, len(values), round(np.median(values)), round(max(values)))


if __name__ == "__main__":
    main()
