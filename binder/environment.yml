name: nbdist
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pip
  - pytorch-cpu=2.14.1
