"""Races between the page's requests and the user's first actions, in Chromium. Each test fixes the order."""

import numpy as np
from chromium import StudioTab
from playwright.sync_api import expect
from studios import open_studio
from synthetic_data import save_image


def test_a_slow_start_neither_takes_the_focus_nor_replaces_the_open_image(context, project, fake_method):
    held_requests = []
    with open_studio(project.images, project.out) as client:
        page = context.new_page()
        page.route("**/api/classes", lambda route: held_requests.append(route), times=1)
        page.goto(f"{client.url}#all/unknown")
        page.locator(".tile").nth(2).click()
        expect(page.locator("#image-name")).to_have_text("02.png")
        with page.expect_response("**/status"):
            held_requests[0].continue_()
        expect(page.locator("#dataset-name")).to_contain_text("8 images")
        fitted_zoom = page.locator("#fit-image").text_content()
        page.keyboard.press("+")
        assert page.locator("#class-name").input_value() == ""
        assert page.locator("#fit-image").text_content() != fitted_zoom
        assert page.locator("#image-name").text_content() == "02.png"
        page.close()


def test_a_detail_crop_is_fetched_again_after_a_connection_error(context, project, fake_method):
    save_image(project.directory / "large/black.png", np.zeros((1100, 1100, 3), np.uint8))
    with open_studio(project.directory / "large", project.out, classes=project.classes) as client:
        tab = StudioTab(context, client.url)
        tab.page.route("**/preview?window=*", lambda route: route.abort(), times=1)
        # Only the last of these steps magnifies the preview enough for a detail crop.
        with tab.page.expect_response("**/preview?window=*") as response:
            tab.press_keys("+", "+", "+")
        assert response.value.ok
        tab.page.close()
