# From the repository's root: conda env create -f environment.yml
name: videolifter
channels:
  - conda-forge
dependencies:
  - python=3.14
  - cxx-compiler
  - pip
  - pip:
      - --editable .[dev]
