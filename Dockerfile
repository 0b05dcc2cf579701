# `make image` builds the same image without a Docker engine: it runs the same script, and reads the last stage's
# ENV, USER and LABEL lines. Keep those to one value a line.

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=private \
    hack/image/rootfs.sh /rootfs

FROM scratch
ARG VERSION=unknown
COPY --from=build /rootfs /
ENV PATH=/usr/local/bin
USER 65532:65532
LABEL org.opencontainers.image.title="vpc-operator"
LABEL org.opencontainers.image.description="Private networks declared with kubectl apply"
LABEL org.opencontainers.image.licenses="Apache-2.0"
LABEL org.opencontainers.image.version="$VERSION"
