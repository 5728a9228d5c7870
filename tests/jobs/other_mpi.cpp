// For LD_PRELOAD: an MPI of another family than Halay's, as far as the runtime looks at one.

extern "C" int PMPI_Init_thread() {  // NOLINT(readability-identifier-naming)
  return 1;
}
