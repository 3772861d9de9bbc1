# An image for --on kubernetes: scripts/package && docker build -f packaging/Dockerfile .
FROM python:3.14-slim
COPY dist/*.whl /tmp/
RUN pip install --no-cache-dir /tmp/*.whl torch scikit-learn \
    && useradd --create-home --uid 65532 shoal
USER 65532
WORKDIR /home/shoal
COPY examples/elastic_digits.py .
