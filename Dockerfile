FROM python:3.11-slim AS build
RUN pip install --no-cache-dir uv==0.14.0
# The root is read-only in a pod, so Python could not cache bytecode there.
ENV UV_PROJECT_ENVIRONMENT=/opt/perdure UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --no-install-project
COPY . .
RUN uv sync --frozen --no-dev --no-editable
# So that `pip install`, in an image built from this one, installs where the worker looks.
RUN /opt/perdure/bin/python -m ensurepip --default-pip

FROM python:3.11-slim
RUN python -m compileall -q -x '/(test|lib2to3)/' /usr/local/lib/python3.11
COPY --from=build /opt/perdure /opt/perdure
ENV PATH=/opt/perdure/bin:$PATH
USER 65532:65532
ENTRYPOINT ["perdure"]
