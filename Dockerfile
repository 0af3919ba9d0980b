# docker build --platform linux/amd64 --target operator -t REGISTRY/enginefleet-operator:0.3.0 .
# docker build --platform linux/amd64 --target builder  -t REGISTRY/enginefleet-builder:0.3.0-26.05 .
ARG PYTHON_IMAGE=python:3.12-slim
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.05-py3

# The dependencies get a layer of their own, which a change to the source leaves cached.
FROM ${PYTHON_IMAGE} AS requirements
COPY pyproject.toml constraints.txt /src/
RUN mkdir /requirements && cd /requirements && cp /src/constraints.txt . && python3 -c "import tomllib; \
project = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
open('operator.txt', 'w').write('\n'.join(project['dependencies'])); \
open('builder.txt', 'w').write('\n'.join(project['optional-dependencies']['builder']))"

FROM ${PYTHON_IMAGE} AS wheel
COPY pyproject.toml README.md /src/
COPY operator /src/operator
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /dist /src

FROM ${PYTHON_IMAGE} AS operator
COPY --from=requirements /requirements /tmp/requirements
RUN python3 -m venv --without-pip /opt/enginefleet && cd /tmp/requirements \
 && python3 -m pip --python /opt/enginefleet/bin/python install --no-cache-dir -c constraints.txt -r operator.txt
COPY --from=wheel /dist /tmp/dist
RUN python3 -m pip --python /opt/enginefleet/bin/python install --no-cache-dir --no-deps /tmp/dist/*.whl
ENV PATH=/opt/enginefleet/bin:$PATH
USER 65532:65532
ENTRYPOINT ["enginefleet"]

# Made from the image that serves, so that builder and server share one libnvinfer.
FROM ${TRITON_IMAGE} AS builder
# NVIDIA's points at DALI's packages. They would hide ours, and pip would take them as installed.
ENV PYTHONPATH=
COPY --from=requirements /requirements /tmp/requirements
RUN python3 -m venv --without-pip /opt/enginefleet && cd /tmp/requirements \
 && python3 -m pip --python /opt/enginefleet/bin/python install --no-cache-dir -c constraints.txt \
      -r operator.txt -r builder.txt
# NVIDIA's images export TRT_VERSION, at times with a "+cuda" suffix. The check below trusts only the library.
ARG TENSORRT_BINDINGS=tensorrt-cu13-bindings
ARG TENSORRT_VERSION
# A TensorRT-LLM image needs no bindings: there, the image's own tools do the building.
# ".*" also takes a reissue, such as 10.14.1.48.post1. Up to 10.7, PyPI's versions have no build number.
RUN version="${TENSORRT_VERSION:-${TRT_VERSION%%+*}}"; \
    bindings() { python3 -m pip --python /opt/enginefleet/bin/python install --no-cache-dir "${TENSORRT_BINDINGS}==$1.*"; }; \
    python3 -m pip show --quiet tensorrt_llm 2>/dev/null || bindings "$version" || bindings "${version%.*}"
COPY --from=wheel /dist /tmp/dist
RUN python3 -m pip --python /opt/enginefleet/bin/python install --no-cache-dir --no-deps /tmp/dist/*.whl \
 && /opt/enginefleet/bin/python -m enginefleet.engine.tensorrt.bindings \
 && ln -s /opt/enginefleet/bin/enginefleet /usr/local/bin/enginefleet
ENTRYPOINT ["enginefleet"]
