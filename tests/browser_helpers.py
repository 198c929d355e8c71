"""Using the dashboard as a reader does."""

PHONE = {"width": 360, "has_touch": True, "is_mobile": True}


def settled(tab):
    """Wait until every chart is drawn."""
    tab.locator("[aria-busy]").first.wait_for(state="detached")
    return tab


def without_curves(summary):
    """Most of a page's time goes into the charts of training, which few tests look at."""
    models = {name: model.model_copy(update={"curve": None}) for name, model in summary.models.items()}
    return summary.model_copy(update={"models": models})


def choose(tab, label, option):
    tab.get_by_label(label, exact=True).select_option(label=option)
    settled(tab)


def chart(tab, name):
    return tab.locator(f"[data-name='{name}'] .chart")


def dots(tab, name):
    return chart(tab, name).locator(".mark-symbol.role-mark path")


def tip(tab, name):
    return chart(tab, name).locator(".tip").text_content()


def tab_to(tab, target):
    """Press Tab until an element has the focus."""
    for _ in range(200):
        if target.evaluate("(element) => element === document.activeElement"):
            return
        tab.keyboard.press("Tab")
    raise AssertionError("the keyboard does not reach it")


def saved(tab, button):
    """Press a button, and return the bytes of the file that it saves."""
    with tab.expect_download() as download:
        button.click()
    return download.value.path().read_bytes()


def overflow(tab):
    """The pixels by which the page is wider than the window."""
    return tab.evaluate("document.documentElement.scrollWidth") - tab.viewport_size["width"]
