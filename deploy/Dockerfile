# The exporter and the example app. Build from the repository's root.
FROM python:3.11-slim

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src gunicorn \
    && useradd --create-home app

USER app
WORKDIR /src/deploy
ENV PYTHONUNBUFFERED=1
CMD ["resilience", "exporter", "--host", "0.0.0.0"]
