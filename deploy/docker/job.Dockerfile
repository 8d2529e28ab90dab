# A job and what its model imports:  docker build -f deploy/docker/job.Dockerfile -t lpigd-job JOB_FOLDER
ARG BASE=lpigd-dist:latest
FROM ${BASE}

COPY --chown=1000:1000 . /job
USER 0
RUN if [ -f /job/requirements.txt ]; then \
        pip install --no-cache-dir --constraint /etc/lpigd/constraints.txt --requirement /job/requirements.txt; \
    fi
USER 1000:1000
