# The packages only. latentloom itself goes with each job, so a new release needs no new image.
# This base has the C++ compiler that torch.compile needs, and PyTorch's wheels bring CUDA.
FROM python:3.11-bookworm

COPY requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir --requirement /tmp/requirements.txt

ENV PYTHONUNBUFFERED=1
