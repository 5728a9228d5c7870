# The toolchain that ./dev makes. On a machine with an NVIDIA driver, ./dev drops the lines that say
# "cpu only", and adds the packages of the "gpu:" and "cuda:" comments. HALAY_DEV_CUDA=1 adds only
# those of the "cuda:" comments.
name: halay
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.*=cpu*  # cpu only
  - pytorch=2.14.*=cpu*  # cpu only
  # gpu: libtorch>=2.10=cuda*
  # gpu: pytorch>=2.10=cuda*
  # gpu: cuda-nvrtc-dev
  # gpu: cuda-libraries-dev
  # gpu: cuda-nvtx-dev
  # cuda: cuda-nvcc
  # cuda: cuda-cudart-dev
  # cuda: nccl
  - openmpi=5.0.*
  - gxx=15.*
  - cmake=4.*
  - ninja=1.*
  - make=4.*
  - patch=2.*
  - ccache=4.*
  - nlohmann_json=3.12.*
  - yaml-cpp=0.8.*
  - zlib=1.*
  - cloudpickle=3.*
  - mpi4py=4.*
  - numpy=2.*
  - pytest>=8
  - gtest=1.18.*
  - clang-22=22.*  # Only for the headers that clang-tidy needs.
  - clang-format=22.*
  - clang-tools=22.*
  - shellcheck=0.11.*
  - ruff=0.16.*
  - mypy>=1.18
