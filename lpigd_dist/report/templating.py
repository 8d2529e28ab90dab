"""The HTML templates, in which users' text stays text."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, page: object) -> str:
    return _templates().get_template(template).render(page=page)


@cache
def _templates() -> Environment:
    loader = PackageLoader("lpigd_dist.report")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
