# Built by `launch/gke.sh image`, whose context leaves out what git ignores.
FROM python:3.11-slim
ENV PYTHONUNBUFFERED=1
WORKDIR /opd
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt --editable '.[tpu]'
