FROM python:3.11-slim
COPY . /llmfoundry
RUN pip install --no-cache-dir --constraint /llmfoundry/constraints.txt '/llmfoundry[deepspeed,ort]'
