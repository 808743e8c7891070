"""A comparison, with the ways to show it."""

from framework.apps.comparison.page import render_page
from framework.apps.comparison.results import ComparisonRecord
from framework.apps.comparison.terminal import render_table


class Comparison(ComparisonRecord):
    def html(self) -> str:
        """A page that needs no other file."""
        return render_page(self)

    def __str__(self) -> str:
        return render_table(self)
