"""The table of backends. Each is imported only when asked for, since Ray and gRPC are slow to load."""

import pkgutil
from pathlib import Path

from lpigd_dist.errors import JobError
from lpigd_dist.oracles.protocol import Oracle
from lpigd_dist.workers.protocol import Backend, RunSettings

# By the form of `on`: a word, or the start of an address.
BACKENDS = {
    "local": "lpigd_dist.workers.local:LocalBackend",
    "inline": "lpigd_dist.workers.inline:InlineBackend",
    "ray": "lpigd_dist.workers.ray_backend:RayBackend",
    "ray://": "lpigd_dist.workers.ray_backend:RayBackend",
    "grpc://": "lpigd_dist.service.client:GrpcBackend",
    "grpcs://": "lpigd_dist.service.client:GrpcBackend",
}
SERVERS = {"grpc://", "grpcs://"}


def open_backend(oracle: Oracle, settings: RunSettings, log: Path | None = None) -> Backend:
    """Start the workers that `settings.on` names. The caller closes the backend."""
    forms = [_form(place) for place in settings.on]
    if len(forms) != 1 and not (forms and SERVERS.issuperset(forms)):
        raise JobError(f"`on` is {list(settings.on)}, but must be one place to run, or several gRPC servers.")
    backend: Backend = pkgutil.resolve_name(BACKENDS[forms[0]])(oracle, settings, log)
    return backend


def _form(place: str) -> str:
    scheme, separator, _ = place.partition("://")
    if scheme + separator not in BACKENDS:
        known = ", ".join(form.replace("://", "://HOST:PORT") for form in BACKENDS)
        raise JobError(f"cannot run on {place!r}. Use one of: {known}.")
    return scheme + separator
