"""What report.html and evaluation.html share: the style sheet, and the figures' legends."""

import pytest

from adapters.report.page import rendered
from adapters.report.style import legend_below, panels, wrapped
from tests.support.browser import lost_in_print, needs_browser, opened, spills_sideways

LONG = "non-small_cell_carcinoma_of_the_left_lung, stage"


def table(columns, cell):
    header = "".join(f'<th class="number">{LONG} {at}</th>' for at in range(columns))
    row = "".join(f'<td class="number">{cell(at)}</td>' for at in range(columns))
    rows = f"<tr><th>class</th>{header}</tr><tr><td>{LONG}</td>{row}</tr>"
    return f'<div class="scroll"><table class="dense">{rows}</table></div>'


@needs_browser
def test_wide_tables_and_folded_sections_fit_a_phone_and_are_whole_on_paper(tmp_path):
    body = table(12, lambda at: f"{at}.5<small>(10.0 to 100.0)</small>")
    body += table(30, lambda at: 1000 + at)
    body += f"<details><summary>More</summary><p>{LONG * 3} folded away</p></details>"
    page = rendered("base.html.jinja").replace("<body>", f"<body>{body}")
    (tmp_path / "page.html").write_text(page)
    with opened(tmp_path / "page.html", width=400) as page:
        assert not spills_sideways(page) and lost_in_print(page) == []
        page.evaluate("document.querySelector('style').append('.scroll { overflow: auto }')")
        page.evaluate(
            "document.querySelector('style').append('th { white-space: pre !important }')"
        )
        assert lost_in_print(page)


def test_a_legend_takes_no_room_from_the_plot():
    def plot_size(names):
        figure, (axes,) = panels(1, 4, 3)
        for name in names:
            axes.plot([0, 1], label=name)
        legend_below(figure)
        figure.draw_without_rendering()
        legend = figure.legends[0].get_window_extent()
        assert legend.x0 >= 0 and legend.x1 <= figure.bbox.x1
        assert not legend.overlaps(axes.get_tightbbox())
        return axes.get_window_extent().size

    many = [f"{LONG} {at}" for at in range(12)]
    assert plot_size(many) == pytest.approx(plot_size(["a"]), rel=0.03)


def test_wrapping_twice_changes_nothing():
    once = wrapped([LONG, "x" * 500])
    assert wrapped(once) == once
