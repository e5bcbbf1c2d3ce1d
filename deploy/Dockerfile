# The daemon and the commands, without Python. From the repository's root:
#   docker build -f deploy/Dockerfile -t gradwatch:0.3.0 .
FROM debian:12-slim AS build
COPY scripts /source/scripts
RUN /source/scripts/install-system-packages build
COPY CMakeLists.txt /source/
COPY base /source/base
COPY kernels /source/kernels
COPY proto /source/proto
COPY shim /source/shim
COPY daemon /source/daemon
RUN cmake -S /source -B /build -G Ninja -DGRADWATCH_CUDA=OFF \
 && cmake --build /build --target gradwatch \
 && cmake --install /build --component daemon --strip --prefix /installed

FROM debian:12-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates libcpp-httplib0.11 libcurl4 \
      libgrpc++1.51 libprometheus-cpp-core1.0 libprotobuf32 libsqlite3-0 libyaml-cpp0.7 \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 19470 -g 19470 /run/gradwatch /var/lib/gradwatch
COPY --from=build /installed/bin/gradwatch /usr/local/bin/
USER 19470:19470
ENV GRADWATCH_ADDRESS=unix:/run/gradwatch/daemon.sock XDG_STATE_HOME=/var/lib
EXPOSE 19470
ENTRYPOINT ["gradwatch"]
CMD ["serve", "--http", "0.0.0.0:19470", "--metrics-only"]
