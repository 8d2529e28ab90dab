# From the root of the checkout:  docker build -f deploy/docker/Dockerfile -t lpigd-dist .
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /etc/lpigd/constraints.txt
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /etc/lpigd/constraints.txt "/source[fmu,kubernetes,umbridge]"
COPY --chmod=755 deploy/kubernetes/rayjob-entrypoint /usr/local/bin/

# Without that file in the home folder, Ray asks the cloud providers' metadata addresses where it is running.
RUN useradd --uid 1000 --create-home lpigd \
    && echo '{}' > /home/lpigd/ray_bootstrap_config.yaml \
    && install -d -o lpigd -g lpigd /out
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere

USER 1000:1000
WORKDIR /out
ENTRYPOINT ["lpigd"]
CMD ["--help"]
