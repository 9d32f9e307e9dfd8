FROM python:3.11-slim
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && useradd --system --uid 10001 handrail
USER 10001
# Mount handrail.yaml, and the modules that it imports, here.
WORKDIR /project
ENTRYPOINT ["handrail"]
