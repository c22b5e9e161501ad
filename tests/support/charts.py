"""Reading the charts of a page from Plotly, which drew them."""

from support.commands import until

_TRACES = """canvas => canvas.data.filter(({name}) => name)
    .map(({name, x, y, opacity}) => ({name, x, y, isFaint: opacity < 1}))"""


def traces(page, chart="loss"):
    return page.locator(f"#chart-{chart} .js-plotly-plot").evaluate(_TRACES)


def line(page, chart="loss", name=None):
    """The raw values of the chart's first line, or of the named one, by their place on the x-axis."""
    found = next(each for each in traces(page, chart) if name in (None, each["name"]))
    return dict(zip(found["x"], found["y"], strict=True))


def axis(page, which, chart="loss"):
    return page.locator(f"#chart-{chart} .js-plotly-plot").evaluate(f"canvas => canvas.layout.{which}axis")


def until_axis(page, which, holds, chart="loss"):
    until(lambda: holds(axis(page, which, chart)), 180)


def pixel(page, x, height=0.5, chart="loss"):
    """Where `x` is in the window, at that share of the plot's height."""
    start, end = axis(page, "x", chart)["range"]
    box = page.locator(f"#chart-{chart} .nsewdrag").bounding_box()
    return box["x"] + box["width"] * (x - start) / (end - start), box["y"] + box["height"] * (1 - height)


def drag(page, start, end, chart="loss", meanwhile=lambda: None):
    ends = [pixel(page, x, chart=chart) for x in (start, end)]
    page.mouse.move(*ends[0])
    page.mouse.down()
    page.mouse.move(*ends[1], steps=4)
    meanwhile()
    page.mouse.up()
