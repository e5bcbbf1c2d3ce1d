# Everything that building and running gradwatch needs, without root. docs/reference/install.md has
# the steps.
name: gradwatch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - cxx-compiler
  - c-compiler
  - cmake
  - ninja
  - pkg-config
  - scikit-build-core
  - nanobind
  - cli11
  - cpp-httplib
  - libabseil
  - libcurl
  - libgrpc
  - libhwy
  - libprotobuf
  - libsqlite
  - nlohmann_json
  - openssl
  - prometheus-cpp
  - yaml-cpp
  - zlib
