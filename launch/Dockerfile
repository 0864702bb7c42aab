# Built by `launch/gke.sh image`, whose context leaves out what git ignores.
FROM python:3.11-slim
ENV PYTHONUNBUFFERED=1
ARG EXTRAS=tpu
# ALFWorld's engine is compiled as it installs.
RUN case "$EXTRAS" in *alfworld*) apt-get update && apt-get install --yes build-essential ;; esac
WORKDIR /opd
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt --editable ".[$EXTRAS]"
