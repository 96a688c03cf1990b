from support.page_rig import browser, page, serve  # noqa: F401
