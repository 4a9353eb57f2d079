"""How our objects show themselves in a notebook."""

from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

ROWS_SHOWN, COLUMNS_SHOWN = 30, 20


def html_summary(title: str, table: "pd.DataFrame") -> str:
    """Names stay text: both the title and the cells are escaped."""
    shown = table.to_html(max_rows=ROWS_SHOWN, max_cols=COLUMNS_SHOWN, na_rep="", border=0)
    return f"<p><b>{escape(title)}</b></p>\n{shown}"
