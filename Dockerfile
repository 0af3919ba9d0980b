# docker build --target operator -t REGISTRY/enginefleet-operator:0.1.0 .
# docker build --target builder  -t REGISTRY/enginefleet-builder:0.1.0-26.05 .
ARG PYTHON_IMAGE=python:3.12-slim
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.05-py3

FROM ${PYTHON_IMAGE} AS wheel
COPY pyproject.toml README.md /src/
COPY operator /src/operator
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /dist /src

FROM ${PYTHON_IMAGE} AS operator
COPY constraints.txt /tmp/constraints.txt
COPY --from=wheel /dist /tmp/dist
RUN python3 -m venv --without-pip /opt/enginefleet \
 && python3 -m pip --python /opt/enginefleet/bin/python install --no-cache-dir \
      --constraint /tmp/constraints.txt /tmp/dist/*.whl
ENV PATH=/opt/enginefleet/bin:$PATH
USER 65532:65532
ENTRYPOINT ["enginefleet"]

# Made from the image that serves, so that builder and server share one libnvinfer.
FROM ${TRITON_IMAGE} AS builder
ARG TENSORRT_BINDINGS=tensorrt-cu13-bindings
COPY constraints.txt /tmp/constraints.txt
COPY --from=wheel /dist /tmp/dist
# NVIDIA's images export TRT_VERSION, at times with a "+cuda" suffix. The check trusts only the library.
RUN python3 -m venv --without-pip /opt/enginefleet \
 && python3 -m pip --python /opt/enginefleet/bin/python install --no-cache-dir \
      --constraint /tmp/constraints.txt "$(echo /tmp/dist/*.whl)[builder]" \
      "${TENSORRT_BINDINGS}==${TRT_VERSION%%+*}" \
 && /opt/enginefleet/bin/python -m enginefleet.engine.bindings
RUN ln -s /opt/enginefleet/bin/enginefleet /usr/local/bin/enginefleet
ENTRYPOINT ["enginefleet"]
