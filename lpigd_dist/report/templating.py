"""The HTML templates, in which users' text stays text."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jinja2 import Environment


def render(template: str, page: object) -> str:
    return _templates().get_template(template).render(page=page)


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # a fit without an output folder needs none

    loader = PackageLoader("lpigd_dist.report")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
